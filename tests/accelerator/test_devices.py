"""Off the CPU, both tools give the same results and leave as little trace."""

from functools import partial

import pytest
import torch
from nets import Net
from torch import nn
from torch.nn.functional import dropout, linear
from torch.nn.utils.rnn import pack_padded_sequence

from benchmarks.zoo.cases import CASES, HEALTHY
from initlab import calibrate_, diagnose

# Some of the simulated device's kernels resize their results.
pytestmark = pytest.mark.filterwarnings("ignore:An output with one or more elements")
each = partial(pytest.mark.parametrize, "case", ids=lambda case: case.name)


def located(report):
    return [(f.severity, f.kind, f.module) for f in report.findings]


def test_the_device_refuses_operands_from_the_cpu(device):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, 2, device=device) @ torch.ones(2, 2)


@each(CASES)
def test_a_start_has_the_findings_that_it_has_on_the_cpu(device, case):
    model = case.build(0)
    x, y = case.task.draw()
    expected = diagnose(model, x, loss=partial(case.task.loss_against, y))
    loss = partial(case.task.loss_against, y.to(device))
    report = diagnose(model.to(device), x.to(device), loss=loss)
    assert located(report) == located(expected)


@each(HEALTHY)
def test_a_start_is_rescaled_as_it_is_on_the_cpu(device, case):
    model = case.build(0).eval()  # The two devices draw different dropout masks.
    x, _ = case.task.draw()
    moved = case.build(0).eval().to(device)
    expected, result = calibrate_(model, x), calibrate_(moved, x.to(device))
    factors = {change.name: change.factor for change in expected.changed}
    # Two percent, because that is how closely a tied weight is calibrated.
    assert {c.name: c.factor for c in result.changed} == pytest.approx(factors, 0.02)


def on_the_device(device):
    return nn.Sequential(nn.Dropout(), nn.Linear(64, 64), nn.Dropout()).to(device)


def split_over_two_devices(device):
    return Net(
        lambda m, x: m.last(dropout(m.first(x.cpu()).to(device))),
        first=nn.Linear(64, 64),
        last=nn.Linear(64, 64, device=device),
    )


def stored_on_the_cpu(device):
    def run(m, x):
        return linear(x * torch.rand_like(x), m.weight.to(device))

    return Net(run, weight=nn.Parameter(torch.randn(64, 64) / 8))


NOISY = [on_the_device, split_over_two_devices, stored_on_the_cpu]


@pytest.mark.parametrize("build", NOISY)
@pytest.mark.parametrize("tool", [diagnose, calibrate_])
def test_the_next_random_numbers_on_the_device_are_unchanged(device, x, tool, build):
    model = build(device)
    torch.manual_seed(1)
    expected = torch.rand(8, device=device)
    torch.manual_seed(1)
    tool(model, x.to(device))
    assert torch.rand(8, device=device).equal(expected)


@pytest.mark.parametrize("build", NOISY)
def test_a_report_does_not_depend_on_the_generator_of_the_device(device, x, build):
    model, reports = build(device), []
    for seed in range(2):
        torch.manual_seed(seed)
        reports.append(diagnose(model, x.to(device)).to_dict())
    assert reports[0] == reports[1]


def test_trial_steps_on_the_device_are_undone(device, x):
    model = nn.Sequential(nn.Linear(64, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
    nn.init.zeros_(model[0].weight)
    nn.init.zeros_(model[2].weight)
    before = {k: v.clone() for k, v in model.to(device).state_dict().items()}
    diagnose(model, x.to(device))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("as_default", [False, True])
def test_saturation_is_found_in_a_packed_batch(device, x, kind, as_default):
    model = Net(lambda m, x: m.cells(x)[0].data, cells=kind(8, 32, num_layers=2))
    nn.init.normal_(model.cells.weight_ih_l0, std=30)
    nn.init.normal_(model.cells.weight_ih_l1, std=30)
    batch = pack_padded_sequence(x.view(8, 32, 8), [8] * 16 + [5] * 16)
    (expected,) = diagnose(model, batch).findings
    batch = batch.to(device)
    with torch.device(device if as_default else "cpu"):
        (finding,) = diagnose(model.to(device), batch).findings
    assert finding.kind == "saturation"
    assert finding.measured == pytest.approx(expected.measured, abs=0.01)


def test_a_bias_may_be_added_on_another_device(device, x):
    weight = nn.Parameter(torch.randn(64, 64, device=device))
    model = Net(
        lambda m, x: (x @ m.weight).to("cpu") + m.bias,
        weight=weight,
        bias=nn.Parameter(torch.zeros(64)),
    )
    calibrate_(model, x.to(device))
    assert model(x.to(device)).var().item() == pytest.approx(1, abs=1e-3)
