"""One wrong tensor in a sound model gets the verdict that training gives it."""

from functools import partial

import pytest
import torch
from nets import Net, summary
from torch import nn

from benchmarks.zoo import held_out_models
from benchmarks.zoo.architectures import constant, he, lecun, plain, refill, residual
from benchmarks.zoo.labels import Case, outcome
from benchmarks.zoo.tasks import IMAGES
from initlab import diagnose
from initlab.models import mlp

FOUR = Case("He", partial(plain, 4))
TANH = Case("tanh", partial(plain, 4, lecun, nn.Tanh))
DEFAULT = Case("default", partial(plain, 4, None))
NORMED = Case(
    "BatchNorm",
    partial(plain, 4, he, lambda: nn.Sequential(nn.BatchNorm1d(64), nn.ReLU())),
)
BRANCHED = Case("residual", partial(residual, 6))
TWO_BRANCHES = Case("short residual", partial(residual, 2))
ADAPTERS = Case("adapters", partial(held_out_models.adapters, lecun, constant(0)))
VIT = Case("ViT", held_out_models.vit, IMAGES)


def spoiled(sound, name, init):
    def make():
        model = sound.make()
        init(model.get_parameter(name))
        return model

    return Case(name, make, sound.task, sound)


@pytest.mark.parametrize(
    ("sound", "name", "init", "expected"),
    [
        (FOUR, "2.weight", constant(1), [("error", "exploding")]),
        (TANH, "0.weight", constant(2), [("error", "exploding")]),
        (DEFAULT, "4.weight", constant(1), [("error", "exploding")]),
        (DEFAULT, "2.bias", constant(9), [("error", "vanishing")]),
        (FOUR, "0.weight", constant(0.05), []),
        (NORMED, "2.weight", constant(0.3), [("warning", "exploding")]),
        (BRANCHED, "3.branch.0.weight", constant(0), [("warning", "no-gradient")]),
        (TWO_BRANCHES, "1.branch.0.weight", constant(0), [("warning", "no-gradient")]),
        (ADAPTERS, "2.down.weight", constant(0), [("warning", "no-gradient")]),
        (VIT, "norm.weight", constant(0.002), []),
    ],
)
def test_the_verdict_agrees_with_training(sound, name, init, expected):
    case = spoiled(sound, name, init)
    model, (x, _) = case.build(0), case.task.draw()
    report = diagnose(model, x)
    assert summary(report) == expected
    assert outcome(case, 0)[0] != ("broken" if report.ok else "healthy")


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (lambda m, x: m.body(torch.cat([m.dead(x[:, :32]), x[:, 32:]], 1)), "error"),
        (lambda m, x: torch.cat([h := m.body(x), m.dead(h[:, :32])], 1), "error"),
        (lambda m, x: m.head((h := m.body(x))[:, 32:] + m.dead(h[:, :32])), "warning"),
        (
            lambda m, x: m.body(torch.cat([m.dead(h := x[:, :32]), m.beside(h)], 1)),
            "warning",
        ),
    ],
)
def test_a_dead_branch_is_fatal_if_it_alone_reads_or_writes_something(x, run, expected):
    dead = mlp([32, 32, 32], init=constant(0))
    body, beside, head = mlp([64] * 9, init=he), nn.Linear(32, 32), nn.Linear(32, 4)
    model = Net(run, dead=dead, body=body, beside=beside, head=head)
    assert summary(diagnose(model, x)) == [(expected, "no-gradient")]


def test_a_dead_expert_is_spared_although_it_gets_rows_of_its_own(x):
    def route(m, x):
        h = m.stem(x)
        return torch.cat([m.experts[0](h[:10]), m.experts[1](h[10:])])

    experts = nn.ModuleList(mlp([64, 16, 4], init=init) for init in (constant(0), he))
    model = Net(route, stem=nn.Linear(64, 64), experts=experts)
    assert summary(diagnose(model, x)) == [("warning", "no-gradient")]


def test_values_do_not_stand_in_for_dead_queries_and_keys(x):
    def run(m, x):
        h = m.stem(x.view(-1, 8, 8))
        mixed = (m.query(h) @ m.key(h).mT).softmax(-1) @ m.value(h)
        return m.head(h + m.out(mixed))

    square = {
        n: nn.Linear(32, 32, bias=False) for n in ("query", "key", "value", "out")
    }
    model = Net(run, stem=nn.Linear(8, 32), **square, head=nn.Linear(32, 4))
    refill(model, dict.fromkeys(["query.weight", "key.weight"], constant(0)))
    assert summary(diagnose(model, x)) == [("error", "no-gradient")]


def test_many_small_gains_in_a_row_do_not_soon_grow(x):
    def activation():
        norm = refill(nn.LayerNorm(64), {"weight": constant(0.003)})
        return nn.Sequential(norm, nn.ReLU())

    assert summary(diagnose(plain(9, he, activation), x)) == [("error", "vanishing")]


def test_a_constant_layer_is_harmless_if_the_data_go_round_it(x):
    model = Net(
        lambda m, x: m.body(x + m.gate * m.branch(x)),
        gate=nn.Parameter(torch.zeros(1)),
        branch=refill(nn.Linear(64, 64), {"weight": constant(1)}),
        body=plain(2),
    )
    assert diagnose(model, x).findings == ()
