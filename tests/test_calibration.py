"""calibrate_ is checked with the tests' own hooks, not against its own report."""

import copy
import math
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nets import Net
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

from initlab.calibration import CalibrationError, calibrate_
from initlab.models import linears, mlp

STOCK = (nn.Linear, nn.modules.conv._ConvNd, nn.Embedding, nn.MultiheadAttention)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def variances(model, /, *args, kinds=STOCK, **kwargs):
    """Return each layer's output variance at each call, in execution order."""
    seen = {}

    def record(name, output):
        output = output[0] if isinstance(output, tuple) else output
        seen.setdefault(name, []).append(output.double().var().item())

    hooks = [
        module.register_forward_hook(lambda m, a, out, name=name: record(name, out))
        for name, module in model.named_modules()
        if isinstance(module, kinds)
    ]
    with torch.no_grad():
        model(*args, **kwargs)
    for hook in hooks:
        hook.remove()
    return seen


def assert_unit(seen, count, tolerance=2e-3):
    assert [calls[0] for calls in seen.values()] == pytest.approx(
        [1] * count, abs=tolerance
    )


def state(model):
    return copy.deepcopy(model.state_dict())


def moved(model, before):
    now = model.state_dict()
    same = lambda a, b: torch.allclose(a, b, 0, 0, equal_nan=True)  # noqa: E731
    return {name for name in before if not same(before[name], now[name])}


def reasons(result):
    return {skip.name: skip.reason for skip in result.skipped}


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(
    widths=st.lists(st.integers(8, 24), min_size=2, max_size=7),
    activation=st.sampled_from([nn.ReLU, nn.Tanh, nn.GELU, nn.Sigmoid, nn.Identity]),
    exponent=st.integers(-25, 25),
)
def test_any_mlp_at_any_scale_is_exact_in_two_passes(widths, activation, exponent):
    model, x = mlp(widths, activation), torch.randn(16, widths[0]) + 1
    for layer in linears(model):
        layer.weight.data *= 10.0**exponent
    before, calls = state(model), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    result = calibrate_(model, x)
    assert len(calls) == result.passes == 2 and not result.skipped
    assert_unit(variances(model, x), len(widths) - 1)
    assert moved(model, before) == {change.name for change in result.changed}
    for change in result.changed:
        assert torch.equal(
            model.get_parameter(change.name), before[change.name] * change.factor
        )


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh, nn.Sigmoid])
def test_depth_500(activation):
    model, x = mlp([16] * 501, activation), torch.randn(16, 16)
    assert calibrate_(model, x).passes == 2
    assert_unit(variances(model, x), 500)


def test_a_forward_that_belongs_to_no_python_module():
    model, x = nn.Linear(8, 8), torch.randn(32, 8)
    model.forward = eval("lambda x: x @ w", {"w": model.weight})
    calibrate_(model, x)
    assert_unit(variances(model, x), 1)


def test_a_second_call_changes_nothing():
    model, x = mlp([8] * 5), torch.randn(32, 8)
    calibrate_(model, x)
    before = state(model)
    result = calibrate_(model, x)
    assert not moved(model, before) and not result.changed
    assert set(reasons(result).values()) == {"its output already has unit variance"}


def test_execution_order_keywords_and_an_unused_branch():
    def run(m, *, model, x):
        return {"logits": m.last(m.first(x).relu() * model)}

    parts = {name: nn.Linear(8, 8) for name in ["last", "spare", "first"]}
    net, inputs = Net(run, **parts), {"model": 3.0, "x": torch.randn(32, 8)}
    result = calibrate_(net, **inputs)
    assert [change.name for change in result.changed] == ["first.weight", "last.weight"]
    assert_unit(variances(net, **inputs), 2)
    assert "no layer was seen to use it" in reasons(result)["spare.weight"]
    assert "spare.weight" in str(result) and "variance 1.00" in str(result)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv1d(4, 6, 3, padding=1, padding_mode="circular"), (8, 4, 6)),
        (lambda: nn.Conv2d(4, 6, 3, stride=2, groups=2), (8, 4, 7, 7)),
        (lambda: nn.Conv2d(4, 6, 3), (4, 8, 8)),
        (lambda: nn.Conv3d(4, 2, 2), (2, 4, 3, 3, 3)),
        (lambda: nn.ConvTranspose2d(4, 6, 4, stride=2), (8, 4, 3, 3)),
    ],
)
def test_convolutions_with_large_biases(make, shape):
    layer, x = make(), torch.randn(shape) + 2
    layer.bias.data = torch.linspace(-0.8, 0.8, len(layer.bias))
    assert calibrate_(layer, x).passes == 2
    assert_unit(variances(layer, x), 1)


def test_a_bias_that_leaves_no_room_is_reported():
    model, x = mlp([8, 8, 4]), torch.randn(32, 8)
    model[2].bias.data = torch.tensor([-5.0, 0, 0, 5])
    model[2].weight.data *= 100
    result = calibrate_(model, x)
    assert result.passes == 2 and "bias alone" in result.changed[1].note
    assert (model(x) - model[2].bias).var().item() == pytest.approx(1, abs=2e-3)
    assert "bias alone" in reasons(calibrate_(model, x))["2.weight"]


def test_embeddings_keep_their_padding_row():
    model = nn.Sequential(nn.Embedding(20, 8, padding_idx=0), nn.Linear(8, 8))
    model[0].weight.data *= 0.02
    tokens = torch.randint(20, (8, 6))
    calibrate_(model, tokens)
    assert_unit(variances(model, tokens), 2)
    assert not model[0].weight[0].any()


@pytest.mark.parametrize("width", [2, 4, 32])
def test_a_codebook_is_not_chased_as_its_rows_change(width):
    def quantize(m, x):
        nearest = torch.cdist(m.encoder(x), m.book.weight).argmin(1)
        return m.decoder(m.book(nearest))

    book, x = nn.Embedding(256, width), torch.randn(512, 16)
    nn.init.uniform_(book.weight, -1 / 256, 1 / 256)
    model = Net(
        quantize, encoder=nn.Linear(16, width), book=book, decoder=nn.Linear(width, 16)
    )
    result = calibrate_(model, x)
    assert result.passes <= 3 and "codebook" in result.changed[1].note
    assert book.weight.var().item() == pytest.approx(1, abs=2e-3)
    assert_unit(variances(model, x, kinds=nn.Linear), 2)
    assert calibrate_(model, x).changed == ()


def test_an_embedding_that_clips_its_rows_is_untouched():
    model = nn.Sequential(nn.Embedding(20, 8, max_norm=1.0), nn.Linear(8, 8))
    before = state(model)
    assert "0.weight" in reasons(calibrate_(model, torch.randint(20, (8, 6))))
    assert moved(model, before) == {"1.weight"}


@pytest.mark.parametrize("training", [True, False])
def test_attention_projections(training):
    block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    model, x = nn.TransformerEncoder(block, 2).train(training), torch.randn(4, 6, 16)
    result = calibrate_(model, x)
    assert len(result.changed) == 8 and result.passes == 2
    attention = model.layers[0].self_attn
    packed = F.linear(x, attention.in_proj_weight, attention.in_proj_bias)
    assert packed.var().item() == pytest.approx(1, abs=2e-3)
    assert_unit(variances(model, x), 6)


def test_a_learned_input_is_skipped_as_what_it_is():
    model = Net(
        lambda m, x: x + m.layer(m.codes),
        codes=nn.Parameter(torch.randn(4, 8)),
        layer=nn.Linear(8, 8),
    )
    assert "input of a layer" in reasons(calibrate_(model, torch.randn(4, 8)))["codes"]


def test_cross_attention_gets_a_factor_for_each_slice():
    attention = nn.MultiheadAttention(16, 2)
    query, memory = torch.randn(5, 4, 16), 50 * torch.randn(7, 4, 16)
    result = calibrate_(attention, query, memory, memory)
    assert result.passes == 2
    assert [c.note for c in result.changed] == ["rows 0 to 15", "rows 16 to 47", ""]
    for_query, for_memory = attention.in_proj_weight.split([16, 32])
    assert F.linear(query, for_query).var().item() == pytest.approx(1, abs=2e-3)
    assert F.linear(memory, for_memory).var().item() == pytest.approx(1, abs=2e-3)
    assert_unit(variances(attention, query, memory, memory), 1)


@pytest.mark.parametrize(
    "run",
    [
        lambda m, x: x @ m.w,
        lambda m, x: (m.w @ x.T).T,
        lambda m, x: x @ m.w.T + m.b,
        lambda m, x: m.b + x @ m.w / math.sqrt(8),
        lambda m, x: 0.1 * F.linear(x, m.w, m.b),
        lambda m, x: F.linear(input=x, weight=m.w * 0.1, bias=m.b),
        lambda m, x: torch.addmm(m.b, x, m.w, beta=0.5, alpha=3),
        lambda m, x: torch.einsum("bi,oi->bo", x, m.w),
        lambda m, x: torch.einsum("bi,oi->bo", [x, m.w]),
        lambda m, x: x @ (m.w.triu() + m.w.triu(1).T),
        lambda m, x: x @ (m.b * m.w / m.w.norm(dim=0)),
        lambda m, x: m.w[x.argmax(1)],
    ],
)
def test_raw_parameters(run):
    w, b = nn.Parameter(7 * torch.randn(8, 8)), nn.Parameter(torch.linspace(-1, 1, 8))
    model = nn.Sequential(Net(run, w=w, b=b), nn.Tanh(), nn.Linear(8, 8))
    x = torch.randn(32, 8)
    assert calibrate_(model, x).passes == 2
    assert_unit(variances(model, x, kinds=(Net, nn.Linear)), 2)


def test_layers_stacked_in_one_parameter():
    def run(m, x):
        return [x := x.relu() @ weight for weight in m.weights]

    model = Net(run, weights=nn.Parameter(torch.randn(4, 16, 16)))
    x = torch.randn(32, 16)
    assert len(calibrate_(model, x).changed) == 4
    assert [z.var().item() for z in model(x)] == pytest.approx([1] * 4, abs=2e-3)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_fused_recurrent_layers_are_reported(kind):
    model = Net(lambda m, x: m.head(m.rnn(x)[0]), rnn=kind(4, 8), head=nn.Linear(8, 4))
    x, before = torch.randn(6, 8, 4), state(model)
    result = calibrate_(model, x)
    assert "recurrent" in reasons(result)["rnn.weight_hh_l0"]
    assert moved(model, before) == {"head.weight"}
    assert_unit(variances(model, x), 1)


def test_a_recurrence_from_a_zero_state_waits_for_a_signal():
    def run(m, steps):
        h = torch.zeros(16, 8)
        for x in steps:
            h = torch.tanh(m.state(h) + m.read(x))
        return h

    model = Net(run, read=nn.Linear(4, 8), state=nn.Linear(8, 8))
    steps = torch.randn(10, 16, 4)
    assert calibrate_(model, steps).passes == 2
    assert variances(model, steps)["state"][1] == pytest.approx(1, abs=2e-3)


def test_a_reused_layer_is_calibrated_at_its_first_call():
    model = nn.Sequential(*[nn.ReLU(), nn.Linear(64, 64)] * 6)
    x = torch.randn(32, 64)
    result = calibrate_(model, x)
    calls = variances(model, x)["1"]
    assert result.passes == 2 and calls[0] == pytest.approx(1, abs=2e-3)
    assert result.changed[0].variances == pytest.approx(calls, rel=1e-3)


@pytest.mark.parametrize("residual", [False, True])
def test_reused_layers_that_drift_are_balanced(residual):
    def run(m, x):
        for _ in range(24):
            x = x + m.b(m.a(x).relu()) if residual else m.a(x).relu()
        return m.head(x)

    parts = {name: nn.Linear(32, 32, bias=False) for name in ["a", "b", "head"]}
    model, x = Net(run, **parts), torch.randn(32, 32)
    calibrate_(model, x)
    for calls in variances(model, x).values():
        assert abs(torch.tensor(calls).log().mean()) < 0.021


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.Identity])
@pytest.mark.parametrize("tie", ["module", "function", "memory"])
def test_a_tied_embedding_takes_the_scale_of_the_head(tie, norm):
    def run(m, tokens):
        h = m.tokens(tokens) + m.positions(torch.arange(6))
        h = m.norm(h + m.mix(h))
        return h @ m.tokens.weight.T if tie == "function" else m.head(h)

    tables = {"tokens": nn.Embedding(100, 32), "positions": nn.Embedding(6, 32)}
    parts = {"mix": nn.Linear(32, 32), "head": nn.Linear(32, 100, bias=False)}
    model, tokens = (
        Net(run, **tables, **parts, norm=norm(32)),
        torch.randint(100, (8, 6)),
    )
    if tie == "module":
        model.head.weight = model.tokens.weight
    elif tie == "memory":
        model.head.weight.data = model.tokens.weight.data
    model.positions.weight.data *= 50
    calibrate_(model, tokens)
    assert model(tokens).var().item() == pytest.approx(1, abs=0.021)
    assert variances(model, tokens)["mix"] == pytest.approx([1], abs=2e-3)
    sizes = [table.weight.square().mean().item() for table in tables.values()]
    assert sizes[1] == pytest.approx(sizes[0], rel=2e-3)
    assert (model.head.weight is model.tokens.weight) == (tie == "module")


def old_weight_norm(layer):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return nn.utils.weight_norm(layer)


@pytest.mark.parametrize(
    ("wrap", "handle"),
    [
        (parametrizations.weight_norm, "0.parametrizations.weight.original0"),
        (old_weight_norm, "0.weight_g"),
        (lambda layer: prune.l1_unstructured(layer, "weight", 0.5), "0.weight_orig"),
    ],
)
def test_parametrized_weights_are_scaled_through_their_handle(wrap, handle):
    model, x = mlp([8, 8, 8]), torch.randn(32, 8)
    wrap(model[0])
    before = state(model)
    assert calibrate_(model, x).passes == 2
    assert moved(model, before) == {handle, "2.weight"}
    # Before any forward pass, which would refresh a stale attribute.
    z = F.linear(x, model[0].weight, model[0].bias)
    assert z.var().item() == pytest.approx(1, abs=2e-3)
    assert_unit(variances(model, x), 2)


@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.spectral_norm,
        nn.utils.spectral_norm,
        parametrizations.orthogonal,
    ],
)
def test_weights_with_a_fixed_scale_are_reported(wrap):
    model, x = mlp([8, 8, 8]), torch.randn(32, 8)
    wrap(model[0])
    before = state(model)
    (skip,) = calibrate_(model, x).skipped
    assert skip.name.startswith("0.") and "spectral norm" in skip.reason
    assert moved(model, before) == {"2.weight"}
    assert variances(model, x)["2"] == pytest.approx([1], abs=2e-3)


def test_frozen_and_zero_weights_are_kept():
    model, x = mlp([8] * 4), torch.randn(32, 8)
    model[0].requires_grad_(False)
    nn.init.zeros_(model[4].weight)
    before = state(model)
    skipped = reasons(calibrate_(model, x))
    assert "frozen" in skipped["0.weight"] and "zero" in skipped["4.weight"]
    assert moved(model, before) == {"2.weight"}


@pytest.mark.parametrize("zero", [0, 2])
def test_layers_behind_a_zero_are_not_fitted_to_its_bias(zero):
    def run(m, x):
        x = m.stem(x)
        return m.head(x + m.branch(x))

    parts = {"stem": nn.Linear(8, 8), "branch": mlp([8] * 4), "head": nn.Linear(8, 8)}
    model, x = Net(run, **parts), torch.randn(32, 8)
    nn.init.zeros_(model.branch[zero].weight)
    before = state(model)
    assert "no signal" in reasons(calibrate_(model, x))["branch.4.weight"]
    upstream = {"branch.0.weight"} if zero else set()
    assert moved(model, before) == {"stem.weight", "head.weight"} | upstream


@pytest.mark.parametrize("inplace", [False, True])
def test_a_layer_behind_a_zero_is_not_fitted_to_dropout_noise(inplace):
    model = mlp([8] * 4, lambda: nn.Dropout(0.3, inplace))
    nn.init.zeros_(model[2].weight)
    before = state(model)
    calibrate_(model, torch.randn(32, 8))
    assert moved(model, before) == {"0.weight"}


def test_a_zero_gain_on_the_main_path_is_kept():
    model = mlp([8] * 3, lambda: nn.LayerNorm(8))
    nn.init.zeros_(model[1].weight)
    before = state(model)
    assert "no signal" in reasons(calibrate_(model, torch.randn(32, 8)))["2.weight"]
    assert moved(model, before) == {"0.weight"}


def test_the_account_is_right_when_the_model_reassigns_its_weights():
    def constrain(layer, args):
        layer.weight.data = layer.weight.data.renorm(2, 0, 100)

    model = mlp([8] * 5)
    for layer in linears(model):
        layer.register_forward_pre_hook(constrain)
    before = state(model)
    result = calibrate_(model, torch.randn(32, 8))
    assert len(result.changed) == 4 and not result.skipped
    for change in result.changed:
        expected = before[change.name] * change.factor
        assert torch.equal(model.get_parameter(change.name), expected)


def test_experts_in_one_grouped_product():
    ends = torch.tensor([12, 32], dtype=torch.int32)
    experts = nn.Parameter(5 * torch.randn(2, 16, 16))
    model = Net(lambda m, x: F.grouped_mm(x, m.experts, offs=ends), experts=experts)
    x = torch.randn(32, 16)
    calibrate_(model, x)
    assert model(x).var().item() == pytest.approx(1, abs=2e-3)


def test_what_the_model_writes_to_a_weight_is_undone():
    def run(m, x):
        result = x @ m.w
        m.w.data[0, 0] += 1e-6
        return result

    model = Net(run, w=nn.Parameter(torch.randn(8, 8)))
    before = state(model)
    (change,) = calibrate_(model, torch.randn(32, 8)).changed
    assert torch.equal(model.w, before["w"] * change.factor)


def test_only_weights_change_under_dropout_batch_norm_and_in_place_operations():
    model = nn.Sequential(
        *[nn.ReLU(inplace=True), nn.Linear(8, 16), nn.BatchNorm1d(16)],
        *[nn.ReLU(inplace=True), nn.Dropout(0.5), nn.Linear(16, 4)],
    )
    x = torch.randn(32, 8)
    model(x.clone()).sum().backward()
    before, batch, grad = state(model), x.clone(), model[1].weight.grad.clone()
    weight, generator = model[1].weight, torch.get_rng_state()
    assert calibrate_(model, x).passes == 2
    assert moved(model, before) == {"1.weight", "5.weight"}
    assert torch.equal(x, batch) and torch.equal(torch.get_rng_state(), generator)
    assert model[1].weight is weight and torch.equal(weight.grad, grad)
    assert all(module.training for module in model.modules())
    assert_unit(variances(model, x), 2)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e5])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions(dtype, scale):
    model, x = mlp([16] * 12), 10 * torch.randn(32, 16, dtype=dtype)
    model[0].weight.data *= scale  # At 1e5 the uncalibrated product overflows float16.
    calibrate_(model.to(dtype), x)
    assert model[0].weight.dtype == dtype
    assert_unit(variances(model, x), 11, max(2e-3, 2 * torch.finfo(dtype).eps))


def test_under_autocast_and_inference_mode():
    model, x = mlp([16] * 6), torch.randn(32, 16)
    with torch.autocast("cpu"):
        calibrate_(model, x)
        assert_unit(variances(model, x), 5, 0.016)
    with torch.inference_mode():
        calibrate_(model, 3 * x)
    assert_unit(variances(model, 3 * x), 5)
    model(x).sum().backward()


def poisoned(model, x):
    x[3, 2] = math.nan


def infinite_weight(model, x):
    model[4].weight.data[0, 0] = math.inf


def frozen_nan(model, x):
    model[6].requires_grad_(False).bias.fill_(math.nan)


def dead(model, x):
    model[2].bias.data.fill_(-100)


def blank(model, x):
    x.zero_()


@pytest.mark.parametrize("seed", range(10))
def test_a_huge_last_bias_does_not_keep_the_factor_from_settling(seed):
    torch.manual_seed(seed)
    model, x = mlp([16, 32, 1]), torch.randn(64, 16)
    nn.init.constant_(model[2].bias, 1e6)
    assert calibrate_(model, x).passes == 2
    assert_unit(variances(model.double(), x.double()), 2)


def limits_its_norm(model, x):
    def limit(layer, args):
        layer.weight.data = layer.weight.data.renorm(2, 0, 0.1)

    model[2].register_forward_pre_hook(limit)


def resets_its_weight(model, x):
    def reset(layer, args):
        layer.weight.data /= layer.weight.norm()

    model[2].register_forward_pre_hook(reset)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (poisoned, "0.weight.*input is not finite"),
        (infinite_weight, "4.weight.*weight is not finite"),
        (frozen_nan, "6.weight.*bias is not finite"),
        (dead, "dies before 4.weight"),
        (blank, "all zero"),
        (resets_its_weight, "2.weight did not settle"),
        (limits_its_norm, "2.weight did not settle"),
    ],
)
def test_a_failure_names_its_cause_and_changes_nothing(spoil, message):
    model, x = mlp([8] * 5), torch.randn(32, 8)
    spoil(model, x)
    before = state(model)
    with pytest.raises(CalibrationError, match=message):
        calibrate_(model, x)
    assert not moved(model, before)


@pytest.mark.parametrize("failing_pass", [1, 2])
def test_an_interrupt_in_either_pass_changes_nothing(failing_pass):
    passes = []

    def run(m, x):
        passes.append(m.norm(x @ m.w))
        if len(passes) == failing_pass:
            raise KeyboardInterrupt

    model = Net(run, w=nn.Parameter(torch.randn(8, 8)), norm=nn.BatchNorm1d(8))
    before = state(model)
    with pytest.raises(KeyboardInterrupt):
        calibrate_(model, torch.randn(32, 8))
    assert not moved(model, before) and not model._forward_hooks


def test_models_and_batches_without_values_are_refused():
    with pytest.raises(ValueError, match="lazy"):
        calibrate_(nn.LazyLinear(4), torch.randn(8, 4))
    with pytest.raises(ValueError, match="empty"):
        calibrate_(nn.Linear(4, 4), torch.randn(0, 4))
    with pytest.raises(TypeError, match="Module"):
        calibrate_(torch.relu, torch.randn(8, 4))


@pytest.mark.parametrize(
    "altered",
    [
        lambda w: w * torch.ones(32, 32).tril(),
        lambda w: torch.ones_like(w).tril() * w,
        lambda w: w * (torch.arange(32) < 20),
        lambda w: w.masked_fill(torch.eye(32).bool(), 0),
        lambda w: torch.where(torch.eye(32).bool(), 0, w),
        torch.abs,
        lambda w: F.pad(w, (0, 0, 2, 2)),
        lambda w: torch.cat([w.rot90(turns) for turns in range(4)]),
        lambda w: w - w.mean(1, keepdim=True),
    ],
)
def test_a_weight_that_is_masked_or_rearranged_in_forward_is_calibrated(altered):
    model = Net(lambda m, x: F.linear(x, altered(m.fc.weight)), fc=nn.Linear(32, 32))
    x = torch.randn(64, 32)
    assert calibrate_(model, x).passes == 2
    assert model(x).var().item() == pytest.approx(1, abs=2e-3)


def test_a_signal_of_a_parameters_shape_is_not_taken_for_a_mask():
    model = Net(
        lambda m, x: (x * m.gain) @ m.weight,
        gain=nn.Parameter(torch.ones(64, 32)),
        weight=nn.Parameter(torch.randn(32, 8)),
    )
    changed = calibrate_(model, torch.randn(64, 32)).changed
    assert [change.name for change in changed] == ["weight"]


@pytest.mark.parametrize(
    "altered",
    [
        lambda w: w.masked_fill(torch.eye(32).bool(), 1),
        lambda w: torch.where(torch.eye(32).bool(), 1, w),
        lambda w: w * (w.abs() < 0.1),
        lambda w: torch.cat([w[:16], w[16:].exp()]),
    ],
)
def test_a_weight_that_its_mask_does_not_scale_with_is_skipped(altered):
    model = Net(
        lambda m, x: m.head(F.linear(x, altered(m.fc.weight))),
        fc=nn.Linear(32, 32),
        head=nn.Linear(32, 4),
    )
    changed = calibrate_(model, 1.1 * torch.randn(64, 32)).changed
    assert [change.name for change in changed] == ["head.weight"]


@pytest.mark.parametrize(
    "run",
    [
        lambda m, x: F.linear(x, m.gain * m.weight / m.weight.norm(dim=1)[:, None]),
        lambda m, x: (m.edges * x) @ m.weight,
    ],
)
def test_neither_a_gain_of_ones_nor_a_binary_batch_hides_a_layer(run):
    model = Net(
        run,
        gain=nn.Parameter(torch.ones(32, 1)),
        edges=nn.Parameter(torch.rand(32, 32)),
        weight=nn.Parameter(torch.randn(32, 32)),
    )
    x = (torch.rand(32, 32) < 0.2).float()
    calibrate_(model, x)
    assert model(x).var().item() == pytest.approx(1, abs=2e-3)
