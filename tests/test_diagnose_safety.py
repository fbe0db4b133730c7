"""diagnose leaves no trace, and refuses what it cannot measure."""

import copy
import gc
import weakref
from collections import deque
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from nets import Net
from torch import nn

from initlab import calibrate_, diagnose


class Touchy(nn.Module):
    """Has state to spoil, writes to its input, and needs a second pass to wake."""

    def __init__(self, fail_on_call=None):
        super().__init__()
        self.body = nn.Sequential(
            nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
            nn.BatchNorm1d(8),
            nn.Dropout(0.3),
        )
        self.head = nn.Sequential(nn.Linear(8, 3), nn.Linear(3, 3, bias=False))
        for parameter in self.head[0].parameters():
            nn.init.zeros_(parameter)
        self.calls, self.fail_on_call = 0, fail_on_call

    def forward(self, x):
        self.calls += 1
        hidden = self.body(x.mul_(2))
        if self.calls == self.fail_on_call:
            raise KeyboardInterrupt
        return self.head(hidden)


def hook_counts(model):
    shared = nn.modules.module
    return [
        len(shared._global_forward_hooks),
        len(shared._global_forward_pre_hooks),
    ] + [
        (len(module._forward_hooks), len(module._forward_pre_hooks))
        for module in model.modules()
    ]


@pytest.mark.parametrize("fail_on_call", [None, 1, 2])
def test_nothing_changes_even_if_the_model_raises(fail_on_call):
    torch.manual_seed(0)
    model, x = Touchy(fail_on_call), torch.randn(16, 8)
    model.body[1].eval()
    model.head.register_forward_hook(lambda *_: None)
    grad = model.head[0].weight.grad = torch.ones(3, 8)
    before, batch, rng = copy.deepcopy(model), x.clone(), torch.get_rng_state()
    hooks = hook_counts(model)

    with pytest.raises(KeyboardInterrupt) if fail_on_call else nullcontext():
        report = diagnose(model, x)
        assert report.ok and "trial move" in report.unseen[-1]

    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [m.training for m in model.modules()] == [
        m.training for m in before.modules()
    ]
    assert model.head[0].weight.grad is grad and (grad == 1).all()
    assert sum(p.grad is not None for p in model.parameters()) == 1
    assert hook_counts(model) == hooks
    assert model.calls == 0 and torch.equal(x, batch)
    assert torch.equal(torch.get_rng_state(), rng) and gc.isenabled()


class Frozen(dict):
    def update(self, *args):
        raise TypeError("frozen")


@pytest.mark.parametrize("tool", [diagnose, calibrate_])
def test_nested_state_and_objects_in_the_batch_are_restored(tool):
    def run(m, batch, cache):
        m.log["sizes"].append(len(batch.x))
        m.recent.append(1)
        m.totals[0] += 1
        cache.append(batch.x)
        batch.x = m.body(batch.x.mul_(2))
        return batch.x

    state = {"log": {"sizes": []}, "recent": deque([0], 1), "totals": [torch.zeros(1)]}
    model = Net(run, body=Touchy(), config=Frozen(width=8), **state)
    x, cache = torch.randn(16, 8), []
    batch = SimpleNamespace(x=x.clone())
    tool(model, batch, cache)
    assert torch.equal(batch.x, x) and cache == [] and model.config == {"width": 8}
    assert (model.log, [*model.recent], model.totals) == ({"sizes": []}, [0], [0])


def test_a_graph_behind_the_input_is_left_alone():
    source = torch.randn(16, 8, requires_grad=True)
    x = source.exp()
    diagnose(Touchy(), x)
    assert source.grad is None
    x.sum().backward()
    assert torch.equal(source.grad, x)


def test_the_report_holds_no_activation():
    model, seen = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)), []
    model[1].register_forward_hook(lambda _, __, out: seen.append(weakref.ref(out)))
    report = diagnose(model, torch.randn(16, 8))
    assert len(report.layers) == 3 and seen[0]() is None


class Argmax(nn.Linear):
    def forward(self, x):
        return super().forward(x).argmax(-1)


@pytest.mark.parametrize(
    ("model", "rows", "loss", "words"),
    [
        (nn.LazyLinear(2), 4, None, "lazy"),
        (nn.Linear(3, 2, device="meta"), 4, None, "meta device"),
        (nn.Linear(3, 2), 0, None, "batch is empty"),
        (Argmax(3, 2), 4, None, "no floating-point tensor"),
        (nn.Linear(3, 2), 4, lambda out: out, r"one floating-point.*\(4, 2\)"),
        (nn.Linear(3, 2), 4, lambda out: out.sum().item(), "a tensor, not float"),
        (nn.Linear(3, 2), 4, lambda out: out.sum().detach(), "detached"),
    ],
)
def test_bad_input_is_refused_by_name(model, rows, loss, words):
    with pytest.raises(ValueError, match=words):
        diagnose(model, torch.randn(rows, 3), loss=loss)


def test_a_model_built_in_inference_mode_is_refused():
    with torch.inference_mode():
        model = nn.Linear(3, 2)
    with pytest.raises(ValueError, match="inference mode"):
        diagnose(model, torch.randn(4, 3))
