"""A function that is written out in steps is judged like torch's own."""

from functools import partial

import pytest
import torch
from linear_forms import FORMS
from nets import Net, summary
from starts import CASES, NAMES
from torch import nn
from torch.nn import functional as F

from benchmarks.zoo.architectures import normal, plain
from initlab import calibrate_, diagnose


def judge(name, rewrite=lambda model: None):
    model = CASES[name].build(0)
    x, y = CASES[name].task.draw()
    rewrite(model)
    return summary(diagnose(model, x, loss=partial(CASES[name].task.loss_against, y)))


def rewrite_linears(form, model):
    def forward(layer, x):
        rows = form(x.flatten(0, -2), layer.weight, layer.bias)
        return rows.reshape(*x.shape[:-1], -1)

    for layer in model.modules():
        if type(layer) is nn.Linear and layer.bias is not None:
            layer.forward = partial(forward, layer)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "name",
    [
        *NAMES,
        "all constant",
        "default, 12 layers",
        "LayerNorm 5, inputs / 100",
        "He regression, weights x 0.01",
        "stacked GRU, weights x 0.01",
        "bias on padding, epsilon 1e-12, zero",
        "sampled code, default",
    ],
)
def test_linear_layers(name, form):
    assert judge(name, partial(rewrite_linears, FORMS[form])) == judge(name)


def softmax(scores, axis):
    powers = (scores - scores.amax(axis, keepdim=True)).exp()
    return powers / powers.sum(axis, keepdim=True)


@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.parametrize(
    ("std", "expected"), [(0.1, []), (5, [("error", "saturation")])]
)
def test_softmax(x, axis, std, expected):
    def run(m, x):
        return m.head((softmax(m.query(x) @ x.mT, axis) @ x).flatten(1))

    model = Net(run, query=nn.Linear(8, 8), head=nn.Linear(64, 10))
    nn.init.normal_(model.query.weight, std=std)
    assert summary(diagnose(model, x.view(32, 8, 8))) == expected


def test_another_quotient_of_powers_is_no_softmax(x):
    def run(m, x):
        powers = m.layer(x).exp()
        return powers / powers.amax(1, keepdim=True)

    report = diagnose(Net(run, layer=nn.Linear(64, 10)), x)
    assert "softmax" not in [layer.operation for layer in report.layers]


@pytest.mark.parametrize("axis", [0, 1])
def test_only_a_mean_over_the_examples_removes_their_offset(monkeypatch, axis):
    def normalize(x, mean, variance, weight, bias, *_):
        centred = x - x.mean(axis, keepdim=True)
        return weight * centred / (x.var(axis, keepdim=True) + 1e-5).sqrt() + bias

    monkeypatch.setattr(F, "batch_norm", normalize)
    severity = "error" if axis else "warning"
    assert judge("BatchNorm 5, inputs + 30") == [(severity, "input-scale")]


def test_a_sigmoid_under_its_other_name(monkeypatch):
    monkeypatch.setattr(torch, "sigmoid", torch.special.expit)
    assert judge("std 10 sigmoid, 5 layers") == [("error", "saturation")]


@pytest.mark.parametrize(
    ("run", "operation"),
    [
        (lambda m, x: (x[:, None] * m.matrix).mean(-1), "summed_product"),
        (lambda m, x: (x[:, None] * m.matrix).sum(1), "mul"),
        (lambda m, x: (x.view(-1, 8, 8) * m.vector.view(8, 1)).sum(1), "mul"),
    ],
)
def test_only_a_sum_over_a_matrixs_inputs_is_a_product(x, run, operation):
    matrix, vector = nn.Parameter(torch.randn(8, 64)), nn.Parameter(torch.ones(8))
    report = diagnose(Net(run, matrix=matrix, vector=vector), x)
    assert report.layers[0].operation == operation


def test_a_product_may_be_summed_twice(x):
    def run(m, x):
        terms = x[..., None] * m.factors
        return terms.sum(1) * terms.mean(1)

    assert diagnose(Net(run, factors=nn.Parameter(torch.randn(64, 8) / 8)), x).ok


def test_a_mean_that_is_only_logged_removes_no_offset(x):
    def run(m, x):
        hidden = m.first(x)
        m.spread = (hidden - hidden.mean(0)).square().mean().item()
        return m.last(hidden.relu())

    model = Net(run, first=nn.Linear(64, 64), last=nn.Linear(64, 10))
    calibrate_(model, x + 30)
    assert summary(diagnose(model, x + 30)) == [("error", "input-scale")]


def test_the_logarithm_of_a_small_probability_is_no_growing_gradient(x):
    def run(m, x):
        probabilities = softmax(m.last(m.first(x).tanh()), 1)
        return -probabilities[range(32), torch.arange(32) % 10].log().mean()

    model = Net(run, first=nn.Linear(64, 64), last=nn.Linear(64, 10))
    nn.init.normal_(model.last.weight, std=1.5)
    assert summary(diagnose(model, x)) == []


def test_an_output_of_probabilities_does_not_hide_a_growing_gradient():
    model = CASES["std 1 tanh, 10 layers"].build(0).append(nn.Softmax(1))
    x, y = CASES["std 1 tanh, 10 layers"].task.draw()
    report = diagnose(model, x, loss=lambda p: F.nll_loss(p.log(), y))
    assert summary(report) == [("error", "saturation")]


def test_as_many_steps_as_examples_are_not_taken_for_a_flattened_batch(x):
    def run(m, x):
        code = m.bridge(m.encode(x)[1])
        return m.head(code.expand(len(x), -1, -1))

    parts = {
        "encode": nn.GRU(32, 8),
        "bridge": nn.Linear(8, 8),
        "head": nn.Linear(8, 8),
    }
    report = diagnose(Net(run, **parts), x.view(8, 8, 32))
    assert report.layers[-1].variation > 0.01


class Unnamed(nn.Module):
    """An activation that is no module call, so that only its arithmetic shows."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def __call__(self, z):
        return self.function(z)


def as_module(function):
    return Net(lambda m, z: function(z))


@pytest.mark.parametrize("wrap", [Unnamed, as_module])
@pytest.mark.parametrize(
    ("function", "flat"),
    [
        (lambda z: z.clamp(-1, 1), True),
        (lambda z: 1 / (1 + (-z.clamp(-40, 40)).exp()), True),
        (lambda z: z / (1 + z * z).sqrt(), True),
        (lambda z: z.sign().detach() + (z - z.detach()), False),
        (lambda z: z / z.std(1, keepdim=True), False),
    ],
)
def test_a_bounded_function_is_known_by_its_slope(x, wrap, function, flat):
    model = plain(4, normal(10), lambda: wrap(function))
    nn.init.normal_(model[-1].weight, std=1 / 8)
    assert (("error", "saturation") in summary(diagnose(model, x))) == flat
