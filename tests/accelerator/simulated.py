"""Build the device of simulated.cpp, and give it the kernels that torch leaves out."""

import subprocess
from pathlib import Path
from types import ModuleType

import torch
from torch.utils.cpp_extension import include_paths, library_paths

NAME = "simulated"
aten = torch.ops.aten
kernels = torch.library.Library("aten", "IMPL")


def install(folder):
    """Add the device to this process, for good."""
    library = folder / "simulated.so"
    subprocess.run(
        ["g++", "-std=c++20", "-shared", "-fPIC", Path(__file__).with_suffix(".cpp")]
        + [f"-I{path}" for path in include_paths()]
        + [f"-L{path}" for path in library_paths()]
        + ["-lc10", "-ltorch_cpu", "-o", library],
        check=True,
    )
    torch.ops.load_library(library)
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, _device_module(torch.ops.simulated.generator()))
    kernels.impl("convolution_overrideable", _convolve, "PrivateUse1")
    kernels.impl("convolution_backward_overrideable", _convolve_back, "PrivateUse1")
    for key in "PrivateUse1", "AutogradPrivateUse1":
        kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        kernels.impl("_thnn_fused_gru_cell", _gru_cell, key)
    # Otherwise a move to this device, unlike one to a GPU, would part tied weights.
    torch.__future__.set_swap_module_params_on_conversion(True)


def _device_module(generator):
    module = ModuleType(NAME)
    vars(module).update(
        is_available=lambda: True,
        current_device=lambda: 0,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda state, device=None: generator.set_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    return module


def _convolve(x, weight, bias, *layout):
    bias = None if bias is None else bias.cpu()
    return aten.convolution(x.cpu(), weight.cpu(), bias, *layout).to(NAME)


def _convolve_back(gradient, x, weight, *layout):
    tensors = gradient.cpu(), x.cpu(), weight.cpu()
    found = aten.convolution_backward(*tensors, gradient.shape[1:2], *layout)
    return tuple(None if one is None else one.to(NAME) for one in found)


def _biased(product, bias):
    return product if bias is None else product + bias


def _lstm_cell(new, old, cell, new_bias=None, old_bias=None):
    gates = _biased(new, new_bias) + _biased(old, old_bias)
    write, keep, candidate, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + write.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(new, old, hidden, new_bias=None, old_bias=None):
    new, old = _biased(new, new_bias).chunk(3, 1), _biased(old, old_bias).chunk(3, 1)
    reset, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    candidate = (new[2] + reset * old[2]).tanh()
    return candidate.lerp(hidden, keep), candidate
