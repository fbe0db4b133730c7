"""One wrong tensor in a sound model gets the verdict that training gives it."""

from functools import partial

import pytest
from nets import summary
from torch import nn

from benchmarks.zoo import held_out_models
from benchmarks.zoo.architectures import constant, he, lecun, plain, residual
from benchmarks.zoo.labels import Case, outcome
from benchmarks.zoo.tasks import IMAGES
from initlab import diagnose

FOUR = Case("He", partial(plain, 4))
TANH = Case("tanh", partial(plain, 4, lecun, nn.Tanh))
DEFAULT = Case("default", partial(plain, 4, None))
NORMED = Case(
    "BatchNorm",
    partial(plain, 4, he, lambda: nn.Sequential(nn.BatchNorm1d(64), nn.ReLU())),
)
BRANCHED = Case("residual", partial(residual, 6))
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
        (VIT, "norm.weight", constant(0.002), []),
    ],
)
def test_the_verdict_agrees_with_training(sound, name, init, expected):
    case = spoiled(sound, name, init)
    model, (x, _) = case.build(0), case.task.draw()
    report = diagnose(model, x)
    assert summary(report) == expected
    assert outcome(case, 0)[0] != ("broken" if report.ok else "healthy")
