"""What enters and leaves a model: uneven features, first states, several outputs."""

from functools import partial

import pytest
import torch
from nets import Net, summary
from torch import nn
from torch.nn.functional import mse_loss, nll_loss, normalize, one_hot

from benchmarks.zoo import unusual
from benchmarks.zoo.architectures import constant, he, normal, plain, refill
from initlab import diagnose
from initlab.models import mlp


@pytest.mark.parametrize(
    ("top", "expected"), [(10, []), (100, ["warning"]), (1000, ["error"])]
)
def test_one_raw_column_drowns_the_others(x, top, expected):
    report = diagnose(plain(3, None), unusual.raw_column(top, x))
    assert summary(report) == [(severity, "input-scale") for severity in expected]


@pytest.mark.parametrize("top, expected", [(30, []), (1000, ["error"])])
def test_one_divisor_for_all_features_does_not_hide_a_raw_column(x, top, expected):
    report = diagnose(plain(3, None), unusual.scaled_as_one(top, x))
    assert summary(report) == [(severity, "input-scale") for severity in expected]


@pytest.mark.parametrize("gain", [0, 1e-5])
def test_two_bare_gains_in_a_row_are_named_and_one_is_harmless(x, gain):
    (finding,) = diagnose(unusual.layer_scales(2, gain), x).findings
    assert (finding.severity, finding.chapter) == ("error", "zero-init")
    assert finding.fix.startswith("start 0.gain")
    assert diagnose(unusual.layer_scales(1, gain), x).findings == ()


def test_a_sinusoidal_code_may_be_uneven():
    torch.manual_seed(0)
    angles = torch.rand(64, 1) * 1e4 ** (-torch.arange(16) / 16)
    code = torch.cat([torch.randn(64, 2), angles.sin(), angles.cos()], 1)
    assert diagnose(mlp([34, 64, 64, 2]), code).findings == ()


def test_positive_weights_may_be_computed_or_fixed(x):
    def layer():
        logs = nn.Parameter(torch.randn(64, 64) - 4.7)
        return Net(lambda m, x: (x @ m.logs.exp()).tanh(), logs=logs)

    fixed = unusual.one_sided(plain, 6).requires_grad_(False)
    for model in [
        nn.Sequential(*(layer() for _ in range(4))),
        nn.Sequential(nn.Linear(64, 64), fixed),
    ]:
        assert "symmetric" not in [f.kind for f in diagnose(model, x).findings]


def test_a_raw_channel_is_found_and_blank_features_are_not_drowned(x):
    images = x.view(32, 4, 4, 4) * torch.tensor([1, 1, 1, 100]).view(4, 1, 1)
    (finding,) = diagnose(nn.Conv2d(4, 8, 3), images).findings
    assert finding.severity == "error" and "each feature" in finding.fix
    assert diagnose(plain(3, None), 5 * x * (torch.arange(64) < 20)).findings == ()


def test_a_raw_column_is_found_beside_a_table_but_not_beside_indicators(x):
    tokens = torch.randint(40, (32,))
    model = Net(
        lambda m, x: m.body(torch.cat([m.table(tokens), x[:, :60]], 1)),
        table=nn.Embedding(40, 4),
        body=plain(3, None),
    )
    report = diagnose(model, unusual.raw_column(1000, x))
    assert summary(report) == [("error", "input-scale")]
    mixed = torch.cat([5 * x[:, :10], one_hot(tokens, 54)], 1)
    assert diagnose(plain(3, None), mixed).findings == ()


def gated_step(m, x, h):
    return (m.old(m.gate(x).sigmoid() * h) + m.new(x)).tanh()


def test_a_first_state_of_zeros_is_no_fault(x):
    layers = {"gate": (64, 16), "old": (16, 16, False), "new": (64, 16)}
    by_hand = Net(gated_step, **{k: nn.Linear(*sizes) for k, sizes in layers.items()})
    for cell in (by_hand, nn.GRUCell(64, 16)):
        assert diagnose(cell, x, torch.zeros(32, 16)).findings == ()


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTM])
def test_a_single_step_says_which_weight_it_could_not_judge(x, kind):
    report = diagnose(kind(64, 16), x[None] if kind is nn.LSTM else x)
    assert report.findings == () and "weight_hh" in " ".join(report.unseen)


def test_an_output_behind_a_dead_relu_is_an_error_beside_a_sound_one(x):
    model = Net(lambda m, x: (m.a(x), m.b(x).relu()), a=plain(3), b=nn.Linear(64, 1))
    nn.init.constant_(model.b.bias, -5)
    assert summary(diagnose(model, x)) == [("error", "no-gradient")]


def test_a_sound_output_does_not_hide_a_dead_one(x):
    assert diagnose(unusual.two_towers(he), x).findings == ()
    model = unusual.two_towers(None)
    (finding,) = diagnose(model, x).findings
    assert finding.severity == "error" and finding.module.startswith("deep.")
    assert diagnose(model, x, loss=lambda both: both[1].square().mean()).findings == ()


def test_a_returned_code_does_not_hide_a_dead_decoder(x):
    model = Net(
        lambda m, x: (m.decode(code := m.encode(x)), code),
        encode=mlp([64, 64], init=he),
        decode=plain(12, None),
    )
    (finding,) = diagnose(model, x).findings
    assert finding.kind == "vanishing" and finding.module.startswith("decode.")


def test_an_output_that_no_data_reach_may_be_constant(x):
    model = Net(
        lambda m, x: (m.body(x), m.prior(x.new_ones(len(x), 64))),
        body=plain(3),
        prior=plain(2),
    )
    assert diagnose(model, x).findings == ()


def test_a_factor_after_a_saturated_output_does_not_hide_it(x):
    assert diagnose(unusual.bounded(0.1), x[:, :4]).findings == ()
    (finding,) = diagnose(unusual.bounded(10), x[:, :4]).findings
    assert (finding.severity, finding.module) == ("error", "body.4")


@pytest.mark.parametrize("learned", [False, True])
def test_the_temperature_of_two_towers_is_blamed_and_no_weight(x, learned):
    scale = torch.tensor(100.0)
    model = Net(
        lambda m, x: m.scale * normalize(m.one(x)) @ normalize(m.other(x)).T,
        scale=nn.Parameter(scale) if learned else scale,
        one=plain(2),
        other=plain(2),
    )
    (finding,) = diagnose(model, x).findings
    assert ("start scale " if learned else "the factor or sum") in finding.fix


def test_a_log_density_may_be_a_large_sum(x):
    def log_density(m, x):
        kept, moved = x.chunk(2, 1)
        log_scale, shift = m.net(kept).chunk(2, 1)
        z = moved * log_scale.exp() + shift
        return log_scale.sum(1) - (z.square().sum(1) + kept.square().sum(1)) / 2

    model = Net(log_density, net=mlp([400, 32, 800]))
    images = torch.randn(32, 800) * (0.5 + torch.rand(32, 1))
    refill(model, {"2.weight": constant(0), "2.bias": constant(0)})
    assert diagnose(model, images).findings == ()
    assert diagnose(model, images, loss=lambda p: -p.mean()).findings == ()
    assert not diagnose(refill(model, {"2.weight": normal(1)}), images).ok


def test_a_mean_of_large_terms_is_a_large_output(x):
    model = Net(lambda m, x: m.head(x).mean(1), head=nn.Linear(1, 1))
    steps = x[:, :1, None].repeat(1, 100, 1)
    assert not diagnose(refill(model, {"weight": constant(500)}), steps).ok


@pytest.mark.parametrize(("std", "expected"), [(32**-0.5, []), (0.02, ["error"])])
def test_the_gradient_at_a_class_token_tells_no_examples_apart(x, std, expected):
    report = diagnose(unusual.bert_classifier(32, std), unusual.keyword()[0])
    assert summary(report) == [(severity, "vanishing") for severity in expected]


def test_a_faint_output_that_may_go_unused_is_an_error_only_in_the_loss(x):
    encoder, (tokens, _) = unusual.bert_classifier(32, 0.02).bert, unusual.keyword()
    assert summary(diagnose(encoder, tokens)) == [("warning", "vanishing")]

    def loss(output):
        return sum((tensor - 1).square().mean() for tensor in output.values())

    assert summary(diagnose(encoder, tokens, loss=loss)) == [("error", "vanishing")]


def test_one_tiny_probability_does_not_make_the_loss_look_flat(x):
    model = nn.Sequential(plain(3), nn.Softmax(1))
    least = model(4 * x).argmin(1)
    report = diagnose(model, 4 * x, loss=lambda p: nll_loss(p.log(), least))
    assert "no-evidence" not in [finding.kind for finding in report.findings]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(
    ("scale", "offset", "expected"),
    [(10, 10, []), (1000, 0, ["warning"]), (1, 30, ["warning"]), (1, 300, ["error"])],
)
def test_distant_targets_are_found(x, scale, offset, expected, reduction):
    loss = partial(mse_loss, target=scale * x[:, :1] + offset, reduction=reduction)
    report = diagnose(mlp([64, 32, 1]), x, loss=loss)
    assert summary(report) == [(severity, "output-scale") for severity in expected]


def test_a_large_constant_in_the_loss_is_no_distant_target(x):
    report = diagnose(plain(3), x, loss=lambda y: y.square().mean() + 1e4)
    assert report.findings == ()


def test_a_last_bias_may_start_at_the_targets_mean(x):
    model = refill(mlp([64, 32, 1]), {"2.bias": constant(2000)})
    (finding,) = diagnose(model, x).findings
    assert finding.severity == "warning" and "2.bias" in finding.fix
    spread = torch.cat([x[:16, :1], -x[:16, :1]])
    loss = partial(mse_loss, target=2000 + 3 * spread)
    assert diagnose(model, x, loss=loss).findings == ()


def test_a_forecaster_may_add_back_the_last_value(x):
    model = Net(lambda m, x: m.net(x - x[:, -1:]) + x[:, -1:], net=mlp([64, 32, 1]))
    assert diagnose(model, x + 100 * torch.randn(32, 1)).findings == ()


def test_a_sum_over_many_elements_is_too_large_for_a_squared_error(x):
    model = Net(lambda m, x: m.each(x[..., None]).sum(1), each=nn.Linear(1, 1))
    refill(model, {"weight": constant(1)})
    for loss in (None, partial(mse_loss, target=x[:, :1])):
        report = diagnose(model, x.repeat(1, 2) + 2 * x[:, :1], loss=loss)
        assert summary(report) == [("error", "output-scale")]


def test_the_loss_decides_whether_outputs_may_be_as_large_as_the_data(x):
    model = Net(lambda m, x: 1000 * m.net(x / 100), net=mlp([64, 32, 1]))
    assert summary(diagnose(model, 100 * x)) == [("warning", "output-scale")]
    report = diagnose(model, 100 * x, loss=partial(mse_loss, target=x[:, :1]))
    assert summary(report) == [("error", "output-scale")]


def test_distant_targets_are_found_from_one_call_of_the_loss(x):
    targets = iter([x[:, :1] + 300])
    report = diagnose(mlp([64, 32, 1]), x, loss=lambda y: mse_loss(y, next(targets)))
    assert summary(report) == [("error", "output-scale")]


def test_flags_that_are_all_zero_stay_flags(x):
    def run(m, x, done):
        scores = m.head(m.cell(x))
        return torch.distributions.Bernoulli(logits=scores).log_prob(done)

    model = Net(run, cell=nn.GRUCell(64, 16), head=nn.Linear(16, 1))
    assert diagnose(model, x, torch.zeros(32, 1)).findings == ()


def test_zeros_that_replace_the_whole_signal_are_no_first_state(x):
    model = Net(lambda m, x, mask: m.b(m.a(x) * mask), a=plain(3), b=nn.Linear(10, 2))
    report = diagnose(model, x, torch.zeros(32, 10))
    assert summary(report) == [("error", "no-gradient")]


def large_regression():
    model = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 1))
    nn.init.normal_(model[2].weight, std=50)
    return model


@pytest.mark.parametrize("distance", [nn.MSELoss(), nn.L1Loss(), nn.HuberLoss()])
def test_large_outputs_that_overshoot_a_little_are_earned(x, distance):
    model = large_regression()
    targets = 0.95 * model(x).detach()
    assert diagnose(model, x, loss=lambda y: distance(y, targets)).ok
    assert not diagnose(model, x, loss=lambda y: distance(y, targets / 100)).ok


def test_a_steep_exponential_loss_does_not_pass_for_a_close_fit(x):
    model, counts = large_regression().double(), torch.ones(32, 1)
    report = diagnose(model, x.double(), loss=lambda y: nn.PoissonNLLLoss()(y, counts))
    assert summary(report) == [("error", "output-scale")]


def test_a_loss_on_covariances_does_not_pass_for_a_close_fit(x):
    layer = nn.Linear(64, 16)
    nn.init.normal_(layer.weight, std=20)
    report = diagnose(
        layer, x, loss=lambda y: (y.T.cov() - torch.eye(16)).square().sum()
    )
    assert summary(report) == [("error", "output-scale")]
