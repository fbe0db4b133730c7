// A device for tests. It computes on the CPU, but as a GPU does, it has its own memory
// and random generator and refuses operands from elsewhere. Like Apple's, it has no
// float64.

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

namespace {

using namespace at;
using std::optional;

const Device kDevice(kPrivateUse1, 0);
const DispatchKeySet kKeys(DispatchKey::PrivateUse1);

struct Memory : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    return {data, data, &c10::free_cpu, kDevice};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} memory;

struct Guard : c10::impl::NoOpDeviceGuardImpl<kPrivateUse1> {
  Device getDevice() const override { return kDevice; }
  Device exchangeDevice(Device) const override { return kDevice; }
  Stream getStream(Device) const noexcept override {
    return Stream(Stream::DEFAULT, kDevice);
  }
  Stream exchangeStream(Stream) const noexcept override { return getStream(kDevice); }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

struct Random : CPUGeneratorImpl {
  Random() {
    device_ = kDevice;
    key_set_ = kKeys;
  }
};
Generator generator = make_generator<Random>();

struct Hooks : PrivateUse1HooksInterface {
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Generator getNewGenerator(DeviceIndex) const override {
    return make_generator<Random>();
  }
} hooks;

ScalarType supported(optional<ScalarType> asked) {
  auto type = c10::dtype_or_default(asked);
  TORCH_CHECK_TYPE(type != kDouble, "this device has no float64");
  return type;
}

Tensor allocate(IntArrayRef shape, optional<ScalarType> type, optional<Layout>,
                optional<Device>, optional<bool>, optional<MemoryFormat> format) {
  return at::detail::empty_generic(shape, &memory, kKeys, supported(type), format);
}

Tensor allocate_strided(IntArrayRef shape, IntArrayRef strides, optional<ScalarType> type,
                        optional<Layout>, optional<Device>, optional<bool>) {
  return at::detail::empty_strided_generic(shape, strides, &memory, kKeys, supported(type));
}

Tensor as_cpu(const Tensor& t) {
  return from_blob(t.data_ptr(), t.sizes(), t.strides(), t.options().device(kCPU));
}

Tensor transfer(const Tensor& from, const Tensor& to, bool) {
  as_cpu(to).copy_(as_cpu(from));
  return to;
}

Tensor resize_and_transfer(const Tensor& from, const Tensor& to) {
  return transfer(from, to.resize_(from.sizes()), false);
}

void check_device(const Tensor& t) {
  TORCH_CHECK(!t.is_cpu() || t.dim() == 0, "expected all tensors on the same device");
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for (const auto& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (argument.isTensor()) check_device(argument.toTensor());
    if (argument.isTensorList()) {
      for (const auto& item : argument.toTensorVector()) check_device(item);
    }
  }
  if (!op.hasTag(Tag::nondeterministic_seeded)) return native::cpu_fallback(op, stack);
  auto of_cpu = at::detail::getDefaultCPUGenerator();
  auto saved = of_cpu.get_state();
  of_cpu.set_state(generator.get_state());
  native::cpu_fallback(op, stack);
  generator.set_state(of_cpu.get_state());
  of_cpu.set_state(saved);
}

REGISTER_ALLOCATOR(kPrivateUse1, &memory)
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard)

TORCH_LIBRARY(simulated, library) {
  RegisterPrivateUse1HooksInterface(&hooks);
  library.def("generator", [] { return generator; });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", allocate);
  library.impl("empty_strided", allocate_strided);
  library.impl("_copy_from", transfer);
  library.impl("_copy_from_and_resize", resize_and_transfer);
  // These only describe memory, so they must not be run on a copy.
  library.impl("resize_", native::resize_);
  library.impl("as_strided", native::as_strided_tensorimpl);
  library.impl("view", native::view);
  library.impl("_reshape_alias", native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

}  // namespace
