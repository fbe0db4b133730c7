"""Weights that a model scales, masks or normalizes as it runs."""

import re

import pytest
import torch
from nets import Net, summary
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

from benchmarks.zoo.architectures import constant, he, refill
from initlab import diagnose
from initlab.models import linears, mlp


def computing(function, init=he, depth=6):
    def layer():
        weight = nn.Parameter(torch.empty(64, 64))
        init(weight)
        return Net(lambda m, x: F.linear(x, function(m.weight)).relu(), weight=weight)

    return nn.Sequential(*(layer() for _ in range(depth)), nn.Linear(64, 10))


@pytest.mark.parametrize(("factor", "kind"), [(1 / 8, "vanishing"), (8, "exploding")])
def test_the_fix_allows_for_a_factor_and_works(x, factor, kind):
    model = computing(lambda weight: factor * weight)
    (finding,) = diagnose(model, x).findings
    assert (finding.severity, finding.kind) == ("error", kind)
    stated = float(re.search(r"not (\S+) / fan_in", finding.fix)[1])
    assert stated == pytest.approx(2 * factor**2, rel=0.3)
    for layer in model[:-1]:
        layer.weight.data *= (2 / stated) ** 0.5
    assert diagnose(model, x).findings == ()


def test_the_fix_for_spectral_norm_is_no_redraw(x):
    model = mlp([64] * 10)
    for layer in linears(model):
        parametrizations.spectral_norm(layer)
    (finding,) = diagnose(model, x).findings
    assert "multiply it by a constant" in finding.fix and "draw" not in finding.fix


def test_a_factor_after_the_product_is_not_blamed_on_the_first_weight(x):
    def layer():
        tensors = {"weight": torch.randn(64, 64), "bias": 0.1 * torch.randn(64)}
        return Net(
            lambda m, x: (x @ m.weight / 64 + 1.0 * m.bias).relu(),
            **{name: nn.Parameter(tensor) for name, tensor in tensors.items()},
        )

    (finding,) = diagnose(nn.Sequential(*(layer() for _ in range(5))), x).findings
    assert "a factor of its own" in finding.fix


def standardized(weight):
    return F.layer_norm(weight, weight.shape[1:]) / 32**0.5


def spectral(weight):
    return weight / torch.linalg.matrix_norm(weight, 2)


@pytest.mark.parametrize(
    ("function", "init", "expected"),
    [
        (spectral, nn.init.uniform_, [("error", "symmetric")]),
        (standardized, nn.init.uniform_, []),
        (torch.tril, constant(0.02), [("error", "symmetric")]),
        (standardized, constant(1), [("error", "symmetric")]),
    ],
)
def test_units_are_alike_if_the_computed_weight_makes_them_so(
    x, function, init, expected
):
    assert summary(diagnose(computing(function, init), x)) == expected


def test_a_sparse_mask_parts_the_units_of_a_positive_matrix(x):
    model = mlp([64] * 6, init=lambda weight: nn.init.uniform_(weight, 0, 0.5))
    for layer in linears(model):
        prune.random_unstructured(layer, "weight", 0.9)
    assert "symmetric" not in [finding.kind for finding in diagnose(model, x).findings]


def test_a_harmless_zero_branch_is_not_blamed_for_a_zero_gain_after_it(x):
    model = Net(
        lambda m, x: m.head(m.norm((h := m.stem(x)) + m.branch(h)).relu()),
        stem=nn.Linear(64, 64),
        branch=nn.Linear(64, 64),
        norm=nn.LayerNorm(64),
        head=nn.Linear(64, 10),
    )
    zeros = ["branch.weight", "branch.bias", "norm.weight"]
    (finding,) = diagnose(refill(model, dict.fromkeys(zeros, constant(0))), x).findings
    assert finding.module == "norm" and "norm.weight at one" in finding.fix
    nn.init.ones_(model.norm.weight)
    assert diagnose(model, x).ok
