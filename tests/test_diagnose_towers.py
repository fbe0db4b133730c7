"""Towers side by side are neither skip connections nor layers in a row."""

from functools import partial

import pytest
import torch
from nets import Net, summary
from starts import CASES
from torch import nn

from initlab import diagnose

ANY_TOWERS = [
    "BatchNorm, 32 layers",
    "residual, BatchNorm",
    "SIREN, 10 times too wide",
    "He, depth 50",
    "tanh 6, inputs x 100",
    "targets + 1000",
]


@pytest.mark.parametrize(
    ("name", "seeds"),
    [
        *((name, [0, 0, 0]) for name in [*ANY_TOWERS, "LSTM, recall step 1"]),
        *((name, [0, 1, 2]) for name in ANY_TOWERS),
    ],
)
def test_three_towers_have_the_findings_of_one(name, seeds):
    built = {seed: CASES[name].build(seed) for seed in seeds}
    x, y = CASES[name].task.draw()
    loss = partial(CASES[name].task.loss_against, y)
    towers = nn.ModuleList(built[seed] for seed in seeds)
    model = Net(lambda m, x: [tower(x) for tower in m.towers], towers=towers)
    report = diagnose(model, x, loss=lambda outputs: sum(map(loss, outputs)))
    assert summary(report) == summary(diagnose(built[0], x, loss=loss))


def test_a_second_tower_may_reach_the_step_that_a_recurrence_forgets():
    case = CASES["LSTM, recall step 1"]
    recurrent, (x, y) = case.build(0), case.task.draw()
    direct = nn.Sequential(
        nn.Flatten(), nn.Linear(100, 32), nn.Tanh(), nn.Linear(32, 10)
    )
    model = Net(
        lambda m, x: m.recurrent(x) + m.direct(x), recurrent=recurrent, direct=direct
    )
    assert diagnose(model, x, loss=partial(case.task.loss_against, y)).ok


def test_distant_targets_are_found_beside_a_second_loss(x):
    def run(m, x):
        hidden = m.body(x).relu()
        return m.scores(hidden), m.near(hidden), m.far(hidden)

    def loss(outputs):
        scores, near, far = outputs
        wrong = nn.functional.cross_entropy(scores, torch.arange(32) % 10)
        return wrong + (near - 700).square().mean() + (far - 1000).square().mean()

    heads = {
        "scores": nn.Linear(64, 10),
        "near": nn.Linear(64, 1),
        "far": nn.Linear(64, 1),
    }
    (finding,) = diagnose(
        Net(run, body=nn.Linear(64, 64), **heads), x, loss=loss
    ).findings
    assert (finding.severity, finding.kind) == ("error", "output-scale")
    assert finding.measured == pytest.approx(1000, 0.01)


def test_a_recurrence_may_reach_an_early_step_in_its_second_call():
    case = CASES["LSTM, recall step 1"]
    recurrent, (x, y) = case.build(0), case.task.draw()
    model = Net(lambda m, x: m.body(x) + m.body(x.flip(1)), body=recurrent)
    assert diagnose(model, x, loss=partial(case.task.loss_against, y)).ok


def test_distant_targets_that_hardly_count_are_no_fault(x):
    def loss(outputs):
        main, minor = outputs
        return (main - x).square().sum() + 1e-5 * (minor - 300).square().mean()

    parts = {"main": nn.Linear(64, 64), "minor": nn.Linear(64, 1)}
    model = Net(
        lambda m, x: (m.main(h := m.body(x)), m.minor(h)),
        body=nn.Linear(64, 64),
        **parts,
    )
    assert summary(diagnose(model, x, loss=loss)) == []
