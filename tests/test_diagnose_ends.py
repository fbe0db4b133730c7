"""What enters and leaves a model: uneven features, first states, several outputs."""

from functools import partial

import pytest
import torch
from nets import Net, summary
from torch import nn
from torch.nn.functional import normalize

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


def test_a_raw_channel_is_found_and_blank_features_are_not_drowned(x):
    images = x.view(32, 4, 4, 4) * torch.tensor([1, 1, 1, 100]).view(4, 1, 1)
    (finding,) = diagnose(nn.Conv2d(4, 8, 3), images).findings
    assert finding.severity == "error" and "each feature" in finding.fix
    assert diagnose(plain(3, None), 5 * x * (torch.arange(64) < 20)).findings == ()


@pytest.mark.parametrize(
    "cell",
    [
        partial(nn.GRUCell, 64, 16),
        lambda: Net(
            lambda m, x, h: (m.old(h) + m.new(x)).tanh(),
            old=nn.Linear(16, 16),
            new=nn.Linear(64, 16),
        ),
    ],
)
def test_a_first_state_of_zeros_is_no_fault(x, cell):
    report = diagnose(cell(), x, torch.zeros(32, 16))
    assert report.findings == () and "only zeros" in " ".join(report.unseen)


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
