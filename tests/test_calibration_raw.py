"""A layer that is written by hand is calibrated like torch's own."""

import copy

import pytest
import torch
from linear_forms import FORMS
from nets import Net
from torch import nn
from torch.nn.functional import linear

from initlab.calibration import CalibrationError, calibrate_

WITH_GAINS = {
    **FORMS,
    "gain and bias": lambda x, w, b: x @ w.T / 8 + b,
    "gain as a tensor": lambda x, w, b: (
        torch.divide(x @ w.T, torch.tensor(64.0).sqrt()) + b
    ),
    "bias like the product": lambda x, w, b: (h := x @ w.T) + b.type_as(h).expand_as(h),
    "gain before an activation": lambda x, w, b: linear(x, w, b) * (2 / 64) ** 0.5,
    "gains and casts": lambda x, w, b: (
        (-3 * (x @ w.T).double()).div_(2).neg().float() - b
    ),
}


def stack(form, depth=3, std=0.03):
    """A model with no child that computes, whose layers' outputs are returned too."""

    def run(m, x):
        outputs = []
        for weight, bias in zip(m.weights, m.biases, strict=True):
            outputs.append(form(x, weight, bias))
            x = outputs[-1].relu()
        return outputs

    weights = nn.ParameterList(std * torch.randn(64, 64) for _ in range(depth))
    biases = nn.ParameterList(torch.randn(64) / 2 for _ in range(depth))
    return Net(run, weights=weights, biases=biases)


def assert_unit(outputs, tolerance=1e-3):
    variances = [output.double().var().item() for output in outputs]
    assert variances == pytest.approx([1] * len(outputs), abs=tolerance)


@pytest.mark.parametrize("std", [1e-9, 0.03, 100])
@pytest.mark.parametrize("form", WITH_GAINS)
def test_every_layer_of_a_flat_model_has_unit_variance(x, form, std):
    model = stack(WITH_GAINS[form], std=std)
    result = calibrate_(model, x)
    assert (result.passes, result.skipped) == (2, ())
    assert_unit(model(x))
    assert not calibrate_(model, x).changed


@pytest.mark.parametrize("form", FORMS)
def test_layers_behind_a_zero_are_not_fitted_to_its_bias(x, form):
    model = stack(FORMS[form])
    nn.init.zeros_(model.weights[0])
    assert not calibrate_(model, x).changed


@pytest.mark.parametrize("form", ["x @ w + b", "broadcast", "turned back"])
def test_half_precision_that_would_overflow(x, form):
    model = stack(FORMS[form], std=5000).half()
    calibrate_(model, x.half())
    assert_unit(model(x.half()), 2e-3)


def test_a_bias_that_is_added_outside_autocast(x):
    def form(x, w, b):
        with torch.autocast("cpu"):
            product = x.bfloat16() @ w.T
        return product.float() + b

    model = stack(form)
    calibrate_(model, x)
    assert_unit(model(x), 0.016)


def test_a_bias_whose_result_is_not_assigned(x):
    def form(x, w, b):
        product = x @ w.T
        product.add_(b)
        return product

    model = stack(form)
    assert calibrate_(model, x).passes == 2
    assert_unit(model(x))


def test_a_product_that_is_also_used_without_its_bias(x):
    def run(m, x):
        product = x @ m.weight
        gate = product + m.bias
        return gate, m.head(product * gate.sigmoid())

    weight, bias = (
        nn.Parameter(torch.randn(64, 64)),
        nn.Parameter(torch.randn(64) * 0.8),
    )
    model = Net(run, weight=weight, bias=bias, head=nn.Linear(64, 10))
    calibrate_(model, x)
    assert_unit(model(x))


@pytest.mark.parametrize(
    "rest",
    [
        lambda m, x, product: x + 0.1 * product,
        lambda m, x, product: (product / 8 @ x.T).softmax(-1),
        lambda m, x, product: (product + m.positions) @ x.T,
    ],
    ids=["residual", "attention", "positions"],
)
def test_what_comes_after_a_raw_layer_is_not_undone(x, rest):
    weight, positions = (nn.Parameter(torch.randn(n, 64) * 0.8) for n in (64, 32))
    model = Net(
        lambda m, x: rest(m, x, x @ m.weight), weight=weight, positions=positions
    )
    calibrate_(model, x)
    assert_unit([x @ weight])


def test_a_stock_layer_ends_at_its_own_output(x):
    layer, shift = nn.Linear(64, 64), nn.Parameter(torch.randn(64))
    calibrate_(
        Net(lambda m, x: (30 * m.layer(x) + m.shift).sin(), layer=layer, shift=shift), x
    )
    assert_unit([layer(x)])


def test_a_reused_layer_reports_the_variance_of_each_call(x):
    model = stack(FORMS["x @ w + b"])
    model.weights = nn.ParameterList([model.weights[0]] * 3)
    (change,) = calibrate_(model, x).changed
    assert change.variances == pytest.approx([y.var().item() for y in model(x)], 1e-4)
    assert_unit(model(x)[:1])


@pytest.mark.parametrize("form", [linear, lambda x, w, b: (x * w).sum(1) + b])
def test_a_layer_inside_vmap_is_skipped_and_the_next_is_calibrated(x, form):
    def run(m, x):
        return m.head(torch.vmap(form, (0, None, None))(x, *m.mapped.parameters()))

    model = Net(run, mapped=nn.Linear(64, 64), head=nn.Linear(64, 10))
    before = copy.deepcopy(model.mapped.weight)
    skip = calibrate_(model, x).skipped[0]
    assert skip.name == "mapped.weight" and "vmap" in skip.reason
    assert model.mapped.weight.equal(before)
    assert_unit([model(x)])


@pytest.mark.parametrize(
    "distances",
    [
        lambda z, e: z.square().sum(1, keepdim=True) + e.square().sum(1) - 2 * z @ e.T,
        lambda z, e: -2 * (z @ e.T) + e.square().sum(1),
    ],
)
@pytest.mark.parametrize("width", [4, 256])
@pytest.mark.parametrize("one_hot", [False, True])
def test_a_codebook_that_is_searched_by_a_product(x, distances, width, one_hot):
    def run(m, x):
        rows = distances(m.encode(x), m.codes.weight).argmin(1)
        if one_hot:
            return m.decode(torch.eye(50)[rows] @ m.codes.weight)
        return m.decode(m.codes(rows))

    codes, encode = nn.Embedding(50, width), nn.Linear(64, width)
    nn.init.uniform_(codes.weight, -0.02, 0.02)
    model = Net(run, encode=encode, codes=codes, decode=nn.Linear(width, 64))
    assert "codebook" in calibrate_(model, x).changed[1].note
    assert_unit([encode(x), codes.weight, model(x)])


@pytest.mark.parametrize(
    "activation",
    [
        lambda h: nn.functional.softplus(100 * h) / 100,
        lambda h: 30 * (h / 30).tanh(),
        lambda h: (h / 8).softmax(-1),
    ],
    ids=["sharp softplus", "soft cap", "temperature"],
)
@pytest.mark.parametrize("bias", [0, nn.Parameter(torch.linspace(-1, 1, 64))])
def test_an_activations_own_factor_is_kept(x, activation, bias):
    def layer(x):
        return x @ weight + bias if torch.is_tensor(bias) else x @ weight

    weight = nn.Parameter(torch.randn(64, 64))
    calibrate_(Net(lambda m, x: activation(layer(x)), weight=weight, bias=bias), x)
    assert_unit([layer(x)])


@pytest.mark.parametrize(
    ("terms", "shape"),
    [
        (lambda x, w: (torch.stack([x, -x.relu()]) * w).sum(0), (2, 1, 1)),
        (lambda x, w: (x.view(-1, 8, 8) * w).mean(1), (8, 8)),
        (lambda x, w: (x[:, None] * w).tanh_().sum(-1), (8, 64)),
    ],
    ids=["average", "gain before pooling", "bent in place"],
)
def test_a_weighted_sum_that_is_no_dense_layer_is_kept(x, terms, shape):
    model = Net(lambda m, x: terms(x, m.weight), weight=nn.Parameter(torch.ones(shape)))
    assert not calibrate_(model, x).changed


@pytest.mark.parametrize("std", [1e-300, 1e300])
def test_the_extremes_of_double_precision(x, std):
    layer = nn.Linear(64, 8, dtype=torch.float64)
    nn.init.normal_(layer.weight, std=std)
    calibrate_(layer, x.double())
    assert_unit([layer(x.double())])


def test_a_factor_beyond_single_precision_is_a_clear_error(x):
    layer = nn.Linear(64, 8)
    nn.init.normal_(layer.weight, std=1e-42)
    with pytest.raises(CalibrationError, match="not finite"):
        calibrate_(layer, x)


@pytest.mark.parametrize("predicts_first", [False, True])
def test_a_tied_table_with_a_start_row_is_no_codebook(x, predicts_first):
    def run(m, x):
        table = m.tokens.weight
        hidden = m.norm(m.context(x) + table[0])
        logits = [hidden @ table.T] if predicts_first else []
        return [*logits, m.norm(hidden + m.tokens(torch.arange(32))) @ table.T]

    parts = {"tokens": nn.Embedding(100, 64), "norm": nn.LayerNorm(64)}
    model = Net(run, context=nn.Linear(64, 64), **parts)
    assert "codebook" not in repr(calibrate_(model, x))
    mean_log = torch.stack([logits.var() for logits in model(x)]).log().mean()
    assert abs(mean_log) < 0.02


@pytest.mark.parametrize("scale", [1 / 8, torch.full((1, 1), 1 / 8)])
def test_a_fan_in_factor_counts_without_a_bias(x, scale):
    model = stack(lambda x, w, b: (x @ w.T).mul_(scale))
    calibrate_(model, x)
    assert_unit(model(x))


def test_a_sparse_batch_meets_a_weight_that_was_compared(x):
    def run(m, x):
        return (m.weight - torch.eye(64)).norm(), x @ m.weight

    model = Net(run, weight=nn.Parameter(torch.randn(64, 64)))
    calibrate_(model, x.to_sparse())
    assert_unit(model(x)[1:])
