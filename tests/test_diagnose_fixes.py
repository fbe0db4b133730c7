"""A fix names the thing at fault, and following it clears the finding."""

import re

import pytest
import torch
from nets import Net, summary
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils import parametrizations

from benchmarks.zoo import unusual
from benchmarks.zoo.architectures import adapted, constant, he, normal, plain, refill
from initlab import calibrate_, diagnose
from initlab.models import mlp

pytestmark = pytest.mark.usefixtures("x")  # It seeds the draws.


def only_fix(model, *args, **kwargs):
    (finding,) = diagnose(model, *args, **kwargs).findings
    return finding.fix


def assert_division_mends(model, batch, names):
    pairs = re.findall(r"(?:divide|and) (\S+) by ([\d.e+]*\d)", only_fix(model, batch))
    assert [name for name, _ in pairs] == names
    for name, divisor in pairs:
        model.get_parameter(name).data /= float(divisor)
    assert diagnose(model, batch).findings == ()


def encoder(width, **options):
    return nn.TransformerEncoderLayer(width, 4, 64, 0.0, batch_first=True, **options)


def test_a_scaled_embedding_is_blamed_for_saturated_attention():
    model = Net(
        lambda m, tokens: m.head(m.block(16 * m.table(tokens)).mean(1)),
        table=nn.Embedding(100, 256),
        block=encoder(256),
        head=nn.Linear(256, 10),
    )
    assert_division_mends(model, torch.randint(100, (32, 6)), ["table.weight"])


def test_large_positions_are_blamed_for_drowning_the_patches(x):
    model = Net(
        lambda m, x: m.head(m.block(m.patch(x.view(-1, 4, 16)) + m.positions).mean(1)),
        patch=nn.Linear(16, 32),
        positions=nn.Parameter(100 * torch.randn(4, 32)),
        block=nn.Sequential(encoder(32, norm_first=True), nn.LayerNorm(32)),
        head=nn.Linear(32, 10),
    )
    assert_division_mends(model, x, ["positions"])


def test_a_large_gain_is_named(x):
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 10))
    assert_division_mends(refill(model, {"1.weight": constant(200)}), x, ["1.weight"])


def test_under_weight_norm_the_length_is_divided(x):
    model = refill(plain(2), {"2.weight": normal(10)})
    parametrizations.weight_norm(model[2])
    assert_division_mends(model, x, ["2.parametrizations.weight.original0"])


def test_every_large_head_is_named(x):
    model = Net(lambda m, x: (m.a(x), m.b(x)), a=nn.Linear(64, 10), b=nn.Linear(64, 5))
    refill(model, {"a.weight": normal(10), "b.weight": normal(4)})
    assert_division_mends(model, x, ["a.weight", "b.weight"])


def test_a_sum_over_a_set_is_blamed_and_not_the_weights():
    model = Net(
        lambda m, x: m.read(m.embed(x).sum(1) / m.terms),
        embed=mlp([3, 16, 16], init=he),
        read=mlp([16, 32, 10], init=he),
        terms=1,
    )
    sets = torch.randn(32, 1, 3) + torch.randn(32, 200, 3)
    divisor = re.match(r"divide by (\S+) the sum .* embed.2", only_fix(model, sets))
    model.terms = float(divisor[1])
    assert diagnose(model, sets).findings == ()


def test_a_hidden_bias_is_named_and_a_prior_in_the_head_is_not(x):
    assert "2.bias" in only_fix(refill(plain(4), {"2.bias": constant(30)}), x)
    faded = refill(plain(12, None), {"22.bias": constant(-6)})
    assert only_fix(faded, x).startswith("draw each untrained weight")


def test_a_growing_recurrence_is_named(x):
    model = Net(
        lambda m, x: m.head(m.rnn(x.view(-1, 8, 8))[0][:, -1]),
        rnn=nn.RNN(8, 48, batch_first=True, nonlinearity="relu"),
        head=nn.Linear(48, 10),
    )
    assert "orthogonal_" in only_fix(refill(model, {"hh_l0": normal(1)}), x)


def test_sigmoids_are_blamed_only_if_the_signal_passes_through_them(x):
    def swish():
        return Net(lambda m, z: z * z.sigmoid())

    assert "sigmoid" not in only_fix(plain(6, normal(0.01), swish), x)
    assert "sigmoid" in only_fix(plain(10, None, nn.Sigmoid), x)


def test_gains_that_are_one_are_not_blamed(x):
    model = plain(3, normal(1e-5), lambda: nn.BatchNorm1d(64))
    nn.init.constant_(model[0].bias, 0.1)  # The first input of a norm is not small.
    assert only_fix(model, x).startswith("draw each untrained weight")


def test_one_factor_of_each_zero_adapter_stays_zero(x):
    fix = only_fix(adapted(constant(0), constant(0)), x)
    assert fix.startswith("draw 0.a, 2.a, 4.a at random")
    assert fix.endswith("leave 0.b, 2.b, 4.b at zero.")


def test_every_constant_weight_is_named(x):
    model = refill(plain(4), {"2.weight": constant(0.1), "4.weight": constant(0.1)})
    assert only_fix(model, x).startswith("draw 2.weight, 4.weight at random")


@pytest.mark.parametrize("depth, expected", [(2, []), (4, [("error", "symmetric")])])
def test_calibration_does_not_hide_weights_of_one_sign(x, depth, expected):
    model = unusual.one_sided(plain, depth)
    calibrate_(model, x)
    assert summary(diagnose(model, x)) == expected


@pytest.mark.parametrize("mended", [(0, 1), (4, 5), (0, 5)])
def test_two_sound_layers_in_six_are_enough_wherever_they_lie(x, mended):
    model = unusual.one_sided(plain, 6)
    for place in mended:
        nn.init.kaiming_normal_(model[2 * place].weight)
    assert ("error", "symmetric") not in summary(diagnose(model, x))


def test_a_function_that_is_flat_for_every_example_is_one_cause(x):
    model = refill(mlp([64, 32, 1]).append(nn.Sigmoid()), {"2.bias": constant(30)})
    assert summary(diagnose(model, x)) == [("error", "saturation")]


def test_raw_targets_are_reported_beside_raw_features(x):
    targets = 2e5 + 5e4 * x[:, :1]
    raw, model = unusual.raw_column(1000, x), mlp([64, 32, 1])
    report = diagnose(model, raw, loss=lambda output: mse_loss(output, targets))
    assert summary(report) == [("error", "input-scale"), ("error", "output-scale")]


def test_a_last_bias_far_from_the_targets_is_named(x):
    model = refill(mlp([64, 32, 1]), {"2.bias": constant(500)})
    report = diagnose(model, x, loss=lambda output: mse_loss(output, x[:, :1]))
    assert not report.ok
    assert [f.fix for f in report.findings] == ["start 2.bias at the targets' mean."]


def test_a_bias_at_the_mean_of_spread_out_targets_is_not_blamed(x):
    model, targets = mlp([64, 32, 1]), 5000 + 300 * x[:, :1]
    refill(model, {"2.bias": constant(5000)})
    fix = only_fix(model, x, loss=lambda output: mse_loss(output, targets))
    assert fix.startswith("standardize the targets")


def test_a_linear_model_may_have_distant_targets(x):
    targets = 2e5 + 5e4 * x[:, :1]
    report = diagnose(nn.Linear(64, 1), x, loss=lambda out: mse_loss(out, targets))
    assert report.findings == ()


def test_a_rise_that_a_normalization_undoes_is_not_blamed():
    model = Net(
        lambda m, tokens: m.body(m.norm(m.table(tokens).sum(1))),
        table=nn.Embedding(500, 64),
        norm=nn.LayerNorm(64),
        body=plain(10, None),
    )
    assert only_fix(model, torch.randint(500, (32, 50))).startswith("draw each")


def test_a_zero_gain_with_a_way_round_is_not_counted(x):
    block = Net(lambda m, x: x + m.branch(x), branch=unusual.layer_scales(1)[0])
    fix = only_fix(nn.Sequential(block, unusual.zero_gains(2)), x)
    assert fix.startswith("start 1.1.0.weight")


def test_an_open_gate_is_not_blamed_for_a_detach(x):
    model = Net(
        lambda m, x: m.head(m.body(x).detach() * m.gate(x).tanh()),
        body=mlp([64] * 7, init=he),
        gate=refill(nn.Linear(64, 1), {"weight": normal(0.01), "bias": constant(6)}),
        head=nn.Linear(64, 10),
    )
    assert "detach" in diagnose(model, x).findings[0].fix
