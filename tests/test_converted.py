"""Models that have been quantized or exported."""

import pytest
import torch
from nets import summary
from torch import nn

from benchmarks.zoo.architectures import plain, then
from initlab import calibrate_, diagnose


class Packed(torch.Tensor):
    """Like a quantized weight, it has no storage and serves only its own layer."""

    def __new__(cls, values):
        self = torch.Tensor._make_wrapper_subclass(cls, values.shape)
        self.integers = (64 * values).round().char()
        return self

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is nn.functional.linear:
            with torch._C.DisableTorchFunction():
                return func(args[0], args[1].integers / 64, args[2])
        return torch._C._disabled_torch_function_impl(func, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def test_a_quantized_body_is_measured_by_its_results(x):
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4))
    model[0]._parameters["weight"] = Packed(model[0].weight.detach())
    report = diagnose(model, x)
    assert report.ok and report.layers[0].rms == pytest.approx(0.58, abs=0.1)
    assert [change.name for change in calibrate_(model, x).changed] == ["2.weight"]
    assert model(x).var().item() == pytest.approx(1, abs=2e-3)


def test_an_exported_embedding_is_calibrated(x):
    model, tokens = nn.Embedding(50, 8), torch.randint(50, (32,))
    nn.init.normal_(model.weight, std=0.02)
    exported = torch.export.export(model, (tokens,)).module()
    calibrate_(exported, tokens)
    assert exported(tokens).var().item() == pytest.approx(1, abs=2e-3)


def test_an_exported_dropout_does_not_pass_for_signal(x):
    model = plain(12, None, then(nn.ReLU, nn.Dropout))
    exported = torch.export.export(model, (x,)).module()
    assert summary(diagnose(exported, x)) == [("error", "vanishing")]


def test_an_exported_model_is_seen_like_its_source(x):
    model = nn.Sequential(
        *[m for _ in range(3) for m in (nn.Linear(64, 64), nn.Tanh())]
    )
    for layer in model[::2]:
        nn.init.normal_(layer.weight, std=10)
    exported = torch.export.export(model, (x,)).module()
    assert summary(diagnose(exported, x)) == [("error", "saturation")]
    assert len(calibrate_(exported, x).changed) == 3
    assert diagnose(exported, x).ok
