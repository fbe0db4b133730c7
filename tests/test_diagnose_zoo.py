"""Verdicts on the starts that ``python -m benchmarks.zoo`` labels by training."""

from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path

import pytest
import torch

from benchmarks.zoo import architectures
from benchmarks.zoo.cases import BROKEN, HEALTHY
from benchmarks.zoo.labels import outcome
from initlab import diagnose

CHAPTERS = Path(__file__).parents[1] / "chapters"
CAUSES = {
    "no-gradient": [
        "all zero, ReLU",
        "zero first layer, ReLU",
        "biases of -10",
        "LoRA, both zero",
        "zero gamma, then ReLU",
        "both layers of a branch zero",
        "factorization, zero",
    ],
    "symmetric": ["all zero, sigmoid", "all constant", "uniform on (0, 1)"],
    "non-finite": ["one NaN weight", "std 1, float16"],
    "vanishing": [
        "default, 12 layers",
        "default, 50 layers",
        "default, dropout, 12 layers",
        "default CNN, 12 layers",
        "Xavier, 30 layers",
        "std 0.01 tanh, 10 layers",
        "sigmoid, 10 layers",
        "raw matrices, too small",
        "LSTM, recall step 1",
        "highway, gates open",
    ],
    "exploding": [
        "raw matrices, too large",
        "std 1, 6 layers",
        "std 1 under a zero head",
        "BatchNorm, 32 layers",
        "residual, unscaled, 24 blocks",
        "SIREN, 10 times too wide",
    ],
    "saturation": [
        "std 1 tanh, 10 layers",
        "std 10 sigmoid, 5 layers",
        "RNN, recurrence of std 1",
        "GPT-2, std 5",
        "BERT, std 5",
    ],
    "output-scale": ["regression head of std 100", "head tied to N(0, 1)"],
    "input-scale": ["inputs times 100,000", "inputs over 10,000", "inputs plus 300"],
}
# The same start learns "recall step 100", and only the loss tells the two apart.
NEEDS_ITS_LOSS = "LSTM, recall step 1"


def reports(case):
    for seed in range(3):
        model = case.build(seed)
        x, y = case.task.draw()
        yield diagnose(model, x)
        yield diagnose(model, x, loss=partial(case.task.loss_against, y))


@pytest.mark.parametrize("case", HEALTHY, ids=lambda case: case.name)
def test_a_healthy_start_has_no_error(case):
    for report in reports(case):
        assert report.ok, report


@pytest.mark.parametrize("case", BROKEN, ids=lambda case: case.name)
def test_a_broken_start_has_one_finding_that_names_its_cause(case):
    for report, has_loss in zip(reports(case), cycle([False, True])):
        assert len(report.findings) == 1, report
        finding = report.findings[0]
        assert case.name in CAUSES[finding.kind], report
        assert report.ok == (case.name == NEEDS_ITS_LOSS and not has_loss), report
        assert (CHAPTERS / f"{finding.chapter}.md").exists()


def test_a_steep_gradient_is_only_a_warning_when_there_are_shortcuts():
    torch.manual_seed(0)
    report = diagnose(architectures.resnet(), torch.randn(8, 3, 32, 32))
    (finding,) = report.findings
    assert (finding.severity, finding.kind) == ("warning", "exploding")
    assert finding.measured > 100


def test_training_tells_a_healthy_start_from_a_broken_one():
    sound, zero = HEALTHY[0], BROKEN[0]
    assert outcome(sound, 0)[0] == "healthy"
    assert outcome(replace(zero, sound=sound), 0) == ("broken", None)


@pytest.mark.parametrize("name", ["LoRA, B zero", "LoRA, A zero", "zero last layers"])
def test_a_deliberate_zero_gets_no_warning(name):
    case = next(case for case in HEALTHY if case.name == name)
    assert all(report.findings == () for report in reports(case))
