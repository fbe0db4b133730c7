"""Weights that a model picks, generates or scales as it runs."""

import pytest
import torch
from nets import Net
from torch import nn
from torch.nn import functional as F

from initlab import calibrate_

ROWS = torch.arange(64).roll(1)


def with_head(run, **parts):
    return Net(lambda m, x: m.head(run(m, x).relu()), head=nn.Linear(64, 4), **parts)


def assert_calibrated(model, x, changed):
    result = calibrate_(model, x)
    assert [change.name for change in result.changed] == changed
    assert model(x).var().item() == pytest.approx(1, abs=2e-3)
    return result


def mixed_kernel(m, x):
    kernel = (x.mean(0, keepdim=True).softmax(1) @ m.fc.weight).view(8, 8, 1)
    return F.conv1d(x.view(-1, 8, 8), kernel).flatten(1)


@pytest.mark.parametrize(
    "run",
    [
        lambda m, x: F.linear(x, m.fc.weight[ROWS]),
        lambda m, x: F.linear(x[:, :8], m.fc.weight[ROWS][:, :8]),
        lambda m, x: x @ m.fc.weight[ROWS].T,
        lambda m, x: F.linear(x[:, :8], m.fc(x[:8]).view(64, 8)),
        mixed_kernel,
    ],
)
def test_a_layer_that_makes_a_weight_is_kept(x, run):
    model = with_head(run, fc=nn.Linear(64, 64, bias=False))
    before = model.fc.weight.clone()
    result = assert_calibrated(model, x, ["head.weight"])
    assert model.fc.weight.equal(before) and result.passes == 3
    assert "another layer's weight" in result.skipped[0].reason


@pytest.mark.parametrize("compare", [F.linear, lambda queries, keys: queries @ keys.T])
def test_keys_are_not_taken_for_a_weight(x, compare):
    model = with_head(lambda m, x: compare(x, m.fc(x)), fc=nn.Linear(64, 64))
    assert_calibrated(model, torch.cat([x, -x]), ["fc.weight", "head.weight"])


@pytest.mark.parametrize(
    "apply",
    [
        lambda w, x: torch.bmm(x[:, None], w)[:, 0],
        lambda w, x: (w @ x[..., None])[..., 0],
        lambda w, x: torch.einsum("bi,boi->bo", x, w),
        lambda w, x: torch.einsum("...oi,...i->...o", [w, x]),
        lambda w, x: (torch.stack([x, x.flip(1)], 1) @ w.mT).mean(1),
    ],
)
def test_a_layer_that_makes_a_weight_for_each_example_is_kept(x, apply):
    model = with_head(
        lambda m, x: apply(m.fc(x).view(-1, 64, 64), x), fc=nn.Linear(64, 64 * 64)
    )
    result = assert_calibrated(model, x, ["head.weight"])
    assert "another layer's weight" in result.skipped[0].reason


@pytest.mark.parametrize(
    "score",
    [
        lambda q, k: q.transpose(1, 2) @ k.permute(0, 2, 3, 1),
        lambda q, k: torch.einsum("bthd,bshd->bhts", q, k),
        lambda q, k: torch.einsum("bthd,bshd", q, k).expand(8, 4, 4, 4),
        lambda q, k: q @ k[:, None, :, 0].mT,
        lambda q, k: torch.einsum("bthd,bsd->bhts", q, k[:, :, 0]),
    ],
)
def test_heads_are_not_taken_for_a_weight(x, score):
    def run(m, x):
        q, k = (layer(x.view(8, 4, 64)).view(8, 4, 4, 16) for layer in (m.q, m.k))
        return score(q, k).flatten(1)

    model = with_head(run, q=nn.Linear(64, 64), k=nn.Linear(64, 64))
    assert_calibrated(model, x, ["q.weight", "k.weight", "head.weight"])


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "mix",
    [
        lambda z, x: torch.eye(32).to_sparse_csr() @ z,
        lambda z, x: torch.einsum("bi,bj,bj->bi", z, z, x),
        lambda z, x: torch.einsum(
            "be,bed->bd", x[:, :4].softmax(1), z.view(-1, 4, 16)
        ).repeat(1, 4),
    ],
)
def test_a_result_that_is_only_mixed_is_not_taken_for_a_weight(x, mix):
    model = with_head(lambda m, x: mix(m.fc(x), x), fc=nn.Linear(64, 64))
    assert_calibrated(model, x, ["fc.weight", "head.weight"])


def test_stored_indices_pick_a_weight_and_those_of_the_batch_a_signal(x):
    def run(m, ids):
        return m.nodes.index_select(0, ids) @ m.weight.index_select(0, m.rows)

    matrices = {n: nn.Parameter(torch.randn(64, 64)) for n in ("nodes", "weight")}
    model = with_head(run, rows=ROWS, **matrices)
    assert_calibrated(model, torch.randint(64, (32,)), ["weight", "head.weight"])


@pytest.mark.parametrize("gain", [torch.tensor(0.125), torch.tensor([0.125])])
def test_a_stored_gain_is_part_of_its_layer(x, gain):
    weight = nn.Parameter(torch.randn(8, 64))
    model = Net(lambda m, x: F.linear(x, m.weight) * m.gain, weight=weight, gain=gain)
    assert_calibrated(model, x, ["weight"])


def test_a_complex_weight_is_skipped_as_what_it_is(x):
    (skip,) = calibrate_(
        nn.Linear(64, 4, False, dtype=torch.cfloat), x.cfloat()
    ).skipped
    assert "complex" in skip.reason


def test_a_transposed_bias_does_not_change_the_layout_of_a_result(x):
    layer = Net(
        lambda m, x: x.view(-1, 8, 8) @ m.weight + m.bias.T,
        weight=nn.Parameter(torch.randn(8, 8)),
        bias=nn.Parameter(0.1 * torch.randn(8, 8)),
    )
    model = with_head(lambda m, x: m.layer(x).view(-1, 64), layer=layer)
    assert_calibrated(model, x, ["layer.weight", "head.weight"])
