"""A layer that is written by hand is calibrated like torch's own."""

import copy

import pytest
import torch
from linear_forms import FORMS
from nets import Net
from torch import nn
from torch.nn.functional import linear

from initlab import calibrate_

WITH_GAINS = {
    **FORMS,
    "gain and bias": lambda x, w, b: x @ w.T / 8 + b,
    "gain before an activation": lambda x, w, b: 0.1 * linear(x, w, b),
    "gain on both sides": lambda x, w, b: (3 * (x @ w.T).double() - b).float().div_(2),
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


def test_a_layer_inside_vmap_is_skipped_and_the_next_is_calibrated(x):
    def run(m, x):
        return m.head(torch.vmap(m.mapped)(x))

    model = Net(run, mapped=nn.Linear(64, 64), head=nn.Linear(64, 10))
    before = copy.deepcopy(model.mapped.weight)
    (skip,) = calibrate_(model, x).skipped
    assert skip.name == "mapped.weight" and "vmap" in skip.reason
    assert model.mapped.weight.equal(before)
    assert_unit([model(x)])
