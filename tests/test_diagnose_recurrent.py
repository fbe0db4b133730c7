"""What diagnose sees inside recurrent layers."""

import math
from functools import partial

import pytest
import torch
from nets import Net, summary
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pack_padded_sequence

from benchmarks.zoo.architectures import Recurrent, constant, normal, refill
from benchmarks.zoo.wired import tagger
from initlab import diagnose
from initlab.tracing.candidates import candidates

STACKS = [
    partial(kind, num_layers=layers, **options)
    for kind in (nn.LSTM, nn.GRU)
    for layers in (1, 2)
    for options in ({}, {"bidirectional": True}, {"bias": False}, {"batch_first": True})
] + [partial(nn.LSTM, num_layers=2, proj_size=8)]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("make", STACKS)
def test_a_saturated_last_layer_is_found_in_every_layout(x, make, packed):
    layer, batch = make(8, 32), x.view(16, 16, 8)
    if packed:
        lengths = torch.arange(16, 0, -1)
        batch = pack_padded_sequence(batch, lengths, layer.batch_first)
    assert diagnose(layer, batch).findings == ()
    refill(layer, {f"weight_ih_l{layer.num_layers - 1}": normal(1000)})
    assert diagnose(layer, batch).findings[0].kind == "saturation"


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(
    "fill", [{"weight_ih_l0": normal(30)}, {"bias_ih_l0": constant(6)}]
)
def test_saturation_by_weights_or_by_biases_is_an_error(x, kind, fill):
    model = refill(Recurrent(kind), fill)
    assert summary(diagnose(model, x.view(32, 8, 8))) == [("error", "saturation")]


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_saturation_is_seen_in_a_loop_over_cells(x, kind):
    model = Net(lambda m, x: m.cell(x[:, 1], m.cell(x[:, 0])), cell=kind(8, 32))
    assert diagnose(model, x.view(32, 8, 8)).findings == ()
    refill(model, {"weight_ih": normal(30)})
    assert summary(diagnose(model, x.view(32, 8, 8))) == [("error", "saturation")]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_the_recomputed_candidates_are_the_layers_own(x, kind):
    layer, batch, state = kind(8, 6, 2), x.view(32, 8, 8), torch.randn(2, 8, 6)
    # With these gates pinned, the output is the candidate, or its tanh.
    pinned = {0: 50, 1: -50, 3: 50} if kind is nn.LSTM else {1: -50}
    for bias in (layer.bias_ih_l0, layer.bias_ih_l1):
        for gate, value in pinned.items():
            bias.data[6 * gate : 6 * gate + 6] = value
    state = (state, state) if kind is nn.LSTM else state
    output = layer(batch, state)[0]
    args = batch, state, [*layer.parameters()], True, 2, 0.0, True, False, False
    *_, last = candidates(kind.__name__.lower(), args, output)
    torch.testing.assert_close(last.tanh() if kind is nn.LSTM else last, output)


def test_a_tall_stack_of_default_lstms_passes_too_little(x):
    rows = x.view(32, 8, 8)
    assert diagnose(Recurrent(partial(nn.LSTM, num_layers=2)), rows).findings == ()
    report = diagnose(Recurrent(partial(nn.LSTM, num_layers=6)), rows)
    assert summary(report) == [("error", "vanishing")]


def recall(model, signs, labels):
    return diagnose(model, signs, loss=partial(cross_entropy, target=labels.long()))


@pytest.fixture
def signs(x):
    return x[:, :20, None].sign()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_faint_step_is_an_error_only_if_the_loss_needs_it(signs, kind):
    model = Recurrent(kind, 1)
    (finding,) = recall(model, signs, signs[:, 2, 0] > 0).findings
    assert finding.severity == "error" and "step 3 of 20" in finding.message
    assert recall(model, signs, signs[:, -1, 0] > 0).ok
    assert all(recall(model, signs, torch.rand(32) > 0.5).ok for _ in range(20))
    assert all(recall(model, signs[:n], signs[:n, 2, 0] > 0).ok for n in (1, 2, 4))


def test_a_faint_step_that_only_silence_follows_is_no_error(signs):
    silent = torch.cat([signs[:, :1], torch.zeros(32, 9, 1)], 1)
    assert recall(Recurrent(nn.RNN, 1), silent, signs[:, 0, 0] > 0).ok


def test_a_signal_lost_in_trailing_padding_is_blamed_on_the_memory(x):
    model = Recurrent(nn.LSTM)
    padded = torch.cat([x.view(32, 8, 8), torch.zeros(32, 16, 8)], 1)
    (finding,) = diagnose(model, padded).findings
    assert (finding.severity, finding.module) == ("error", "rnn")
    assert "forget gate" in finding.fix
    model.rnn.bias_ih_l0.data[32:64] += math.log(24)
    assert diagnose(model, padded).findings == ()


def test_a_needed_step_that_has_another_way_to_the_output_is_no_error(signs):
    labels = signs[:, 0, 0] > 0
    flipped = Net(lambda m, x: m.body(x.flip(1)), body=Recurrent(nn.LSTM, 1))
    bypassed = Net(
        lambda m, x: m.body(x) + m.direct(x[:, 0]),
        body=Recurrent(nn.LSTM, 1),
        direct=nn.Linear(1, 10),
    )
    repeated = torch.cat([signs, signs[:, :1]], 1)
    assert recall(flipped, signs, labels).ok
    assert recall(bypassed, signs, labels).ok
    assert recall(Recurrent(nn.LSTM, 1), repeated, labels).ok


def test_chaos_over_a_few_steps_is_an_error(x):
    model = tagger(nn.GRU, dict.fromkeys(["weight_hh_l0", "weight_hh_l1"], normal(3)))
    (finding,) = diagnose(model, torch.randint(64, (32, 8))).findings
    assert (finding.severity, finding.chapter) == ("error", "recurrent-networks")


def test_growth_that_only_warns_across_layers_is_an_error_through_time(x):
    model = tagger(nn.GRU, dict.fromkeys(["weight_hh_l0", "weight_hh_l1"], normal(2.3)))
    (finding,) = diagnose(model, torch.randint(64, (128, 8))).findings
    assert finding.severity == "error" and 30 < finding.measured < 100


@pytest.mark.parametrize("nonlinearity", ["tanh", "relu"])
def test_a_long_memory_is_not_chaos(x, nonlinearity):
    make = partial(nn.RNN, nonlinearity=nonlinearity, bias=False)
    fills = {"weight_hh_l0": nn.init.eye_, "weight_ih_l0": normal(0.003)}
    report = diagnose(refill(Recurrent(make), fills), torch.randn(8, 1000, 8))
    assert "exploding" not in [finding.kind for finding in report.findings]


def test_the_levels_of_a_pyramid_are_not_steps_in_time(x):
    def run(m, x):
        levels = [m.head(x[..., ::step]).mean() for step in (1, 2, 4, 8, 16)]
        return torch.stack(levels) * torch.logspace(-6, 0, 5)

    model = Net(run, head=nn.Conv1d(1, 4, 1))
    assert diagnose(model, x[:, None]).findings == ()
