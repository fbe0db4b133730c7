"""One matrix that is sliced, added as a table, or called on more than the batch."""

import pytest
import torch
from nets import Net
from test_calibration import reasons, variances
from torch import nn
from torch.nn import functional as F

from initlab import calibrate_, diagnose
from initlab.calibration import CalibrationError
from initlab.models import mlp


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_one_factor(model, name, *batch):
    before = model.get_parameter(name).detach().clone()
    (change,) = (c for c in calibrate_(model, *batch).changed if c.name == name)
    torch.testing.assert_close(model.get_parameter(name), before * change.factor)
    return change


@pytest.mark.parametrize("rows", [slice(1, None), slice(None, -1)])
def test_a_head_that_is_tied_to_part_of_a_table(rows):
    model = Net(
        lambda m, ids: m.norm(m.mix(m.table(ids))) @ m.table.weight[rows].T,
        table=nn.Embedding(200, 32),
        mix=nn.Linear(32, 32),
        norm=nn.LayerNorm(32),
    )
    ids = torch.randint(200, (16, 12))
    assert_one_factor(model, "table.weight", ids)
    assert model(ids).var().item() == pytest.approx(1, abs=0.021)


def test_nested_slices_share_a_factor(x):
    def run(m, x):
        return [F.linear(x[:, :k], m.fc.weight[:, :k], m.fc.bias) for k in (16, 32, 64)]

    model = Net(run, fc=nn.Linear(64, 10))
    change = assert_one_factor(model, "fc.weight", x)
    assert change.variances == pytest.approx([z.var().item() for z in model(x)])
    assert change.variances[0] == pytest.approx(1, abs=2e-3)


def test_one_attention_layer_for_itself_and_for_a_memory():
    model = Net(
        lambda m, x, memory: m.attend(m.attend(x, x, x)[0], memory, memory)[0],
        attend=nn.MultiheadAttention(32, 4),
    )
    x, memory = torch.randn(5, 8, 32), torch.randn(7, 8, 32)
    assert_one_factor(model, "attend.in_proj_weight", x, memory)
    packed = F.linear(x, model.attend.in_proj_weight)
    assert packed.var().item() == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize(
    "add", [torch.add, torch.Tensor.add_, lambda signal, rows: rows[None] + signal]
)
@pytest.mark.parametrize("tied", [False, True])
def test_positions_that_are_sliced_are_scaled_as_if_looked_up(add, tied):
    def language_model(positions):
        torch.manual_seed(0)
        model = Net(
            lambda m, ids: m.head(m.norm(add(m.tokens(ids), positions(m.places)))),
            tokens=nn.Embedding(50, 32),
            places=nn.Embedding(20, 32),
            norm=nn.LayerNorm(32),
            head=nn.Linear(32, 50),
        )
        model.places.weight.data *= 3
        if tied:
            model.head.weight = model.tokens.weight
        assert_one_factor(model, "places.weight", torch.randint(50, (16, 12)))
        return model.state_dict()

    sliced = language_model(lambda table: table.weight[:12])
    torch.testing.assert_close(sliced, language_model(lambda t: t(torch.arange(12))))


def test_sliced_positions_are_kept_beside_frozen_tokens():
    model = Net(
        lambda m, ids: m.tokens(ids) + m.places.weight[:12],
        tokens=nn.Embedding.from_pretrained(0.02 * torch.randn(50, 32)),
        places=nn.Embedding.from_pretrained(0.02 * torch.randn(20, 32), freeze=False),
    )
    assert calibrate_(model, torch.randint(50, (16, 12))).changed == ()


@pytest.mark.parametrize(
    ("shape", "run"),
    [
        ((64, 1), lambda m, x: x + m.table.weight.squeeze()),
        ((2, 64), lambda m, x: x * (1 + m.table.weight[0]) + m.table.weight[1]),
    ],
)
def test_a_bias_in_an_embedding_is_kept(x, shape, run):
    assert calibrate_(Net(run, table=nn.Embedding(*shape)), x).changed == ()


def test_learned_queries_are_no_tied_embedding():
    def run(m, ids):
        h, queries = m.tokens(ids), m.queries.weight
        return (queries @ h.mT).softmax(-1) @ h + queries

    model = Net(run, tokens=nn.Embedding(50, 32), queries=nn.Embedding(4, 32))
    calibrate_(model, ids := torch.randint(50, (16, 12)))
    assert variances(model, ids)["tokens"] == pytest.approx([1], abs=2e-3)


@pytest.mark.parametrize("size", [0.001, 0.12, 1.0])
@pytest.mark.parametrize("activation", [torch.tanh, torch.relu])
def test_a_recurrence_is_not_fitted_to_its_learned_first_state(size, activation):
    def run(m, steps):
        h = m.first.expand(len(steps), -1)
        for x in steps.unbind(1):
            h = activation(m.read(x) + m.recur(h))
        return m.head(h)

    layers = {"read": (8, 32), "recur": (32, 32), "head": (32, 4)}
    first = nn.Parameter(size * torch.randn(32))
    model = Net(run, first=first, **{n: nn.Linear(*s) for n, s in layers.items()})
    steps = torch.randn(32, 20, 8)
    calibrate_(model, steps)
    _, *later = variances(model, steps)["recur"]
    assert abs(torch.tensor(later).log().mean()) < 0.021
    assert diagnose(model, steps).ok


def test_a_call_on_a_small_learned_table_does_not_inflate_the_others(x):
    model = Net(
        lambda m, x: m.key(x) @ m.key(m.offsets).T,
        key=nn.Linear(64, 64, bias=False),
        offsets=nn.Parameter(0.02 * torch.randn(9, 64)),
    )
    assert calibrate_(model, x).passes == 2
    assert variances(model, x)["key"][0] == pytest.approx(1, abs=2e-3)


def looped(calls):
    def run(m, x):
        for _ in range(calls):
            x = x + m.block(x)
        return m.head(x)

    return Net(run, block=mlp([32] * 3), head=nn.Linear(32, 3))


def test_a_reused_block_that_overflows_at_its_first_factor_is_balanced():
    model, x = looped(24).half(), torch.randn(64, 32).half()
    calibrate_(model, x)
    for calls in variances(model, x).values():
        assert abs(torch.tensor(calls).log().mean()) < 0.021


def test_balancing_does_not_hide_a_weight_that_is_not_finite():
    model = looped(24)
    model.head.weight.data[0, 0] = torch.nan
    with pytest.raises(CalibrationError, match="head.weight.*weight is not finite"):
        calibrate_(model, torch.randn(64, 32))


def test_a_signal_that_is_also_the_addend(x):
    weight = nn.Parameter(0.01 * torch.randn(64, 64))
    model = Net(lambda m, x: torch.addmm(x, x, m.weight, beta=0.5), weight=weight)
    assert calibrate_(model, x).passes == 2
    assert model(x).var().item() == pytest.approx(1, abs=2e-3)


def test_a_stored_view_of_a_weight_follows_it(x):
    model = mlp([64, 32, 4])
    model.transposed, model.halves = model[0].weight.T, model[0].weight.chunk(2)
    assert calibrate_(model, x).passes == 2
    assert variances(model, x)["0"] == pytest.approx([1], abs=2e-3)
    assert model.transposed.equal(model[0].weight.T)


def test_one_of_two_factors_sets_the_scale(x):
    factors = {name: nn.Parameter(torch.randn(64, 4)) for name in "uv"}
    model = Net(lambda m, x: torch.einsum("bi,ir,jr->bj", x, m.u, m.v), **factors)
    assert "another parameter" in reasons(calibrate_(model, x))["v"]
    assert model(x).var().item() == pytest.approx(1, abs=2e-3)


def test_sequences_of_different_lengths_in_a_nested_tensor():
    rows = [torch.randn(length, 32) for length in (3, 5, 7)]
    model = mlp([32, 32, 4])
    calibrate_(model, torch.nested.nested_tensor(rows, layout=torch.jagged))
    for calls in variances(model, torch.cat(rows)).values():
        assert calls == pytest.approx([1], abs=2e-3)
