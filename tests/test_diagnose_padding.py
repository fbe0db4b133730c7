"""Rows of zeros that enter a normalization, which is steep there."""

from functools import partial

import pytest
import torch
from nets import Net, summary
from torch import nn
from torch.nn.functional import layer_norm, normalize, pad, rms_norm

from benchmarks.zoo.architectures import batch_normed, constant, normal
from benchmarks.zoo.unusual import padded
from initlab import diagnose

cosine = partial(normalize, dim=-1)
NORMS = [
    cosine,
    partial(layer_norm, normalized_shape=[32]),
    partial(rms_norm, normalized_shape=[32]),
]


@pytest.fixture
def rows(x):
    return x.view(-1, 8, 8)


@pytest.mark.parametrize("norm", NORMS)
def test_a_gradient_that_no_parameter_receives_is_no_explosion(rows, norm):
    assert diagnose(padded(norm, None), rows).findings == ()


def test_a_padding_row_is_no_explosion(x):
    model = nn.Sequential(
        nn.Embedding(8, 32, padding_idx=0),
        nn.Linear(32, 32, bias=False),
        nn.RMSNorm(32),
        nn.Linear(32, 10),
    )
    assert diagnose(model, torch.randint(8, (32, 12))).findings == ()


def test_a_zero_bias_on_padding_is_named_and_either_fix_mends_it(rows):
    (finding,) = diagnose(padded(cosine, constant(0)), rows).findings
    assert (finding.severity, finding.module) == ("error", "embed")
    assert "embed.bias" in finding.fix

    def masked(features):
        return cosine(features) * (torch.arange(12) < 8)[:, None]

    assert diagnose(padded(masked, constant(0)), rows).findings == ()
    assert diagnose(padded(cosine, normal(0.1)), rows).findings == ()


def test_the_loss_decides_whether_padded_outputs_count(rows):
    model = Net(
        lambda m, x: m.head(cosine(m.embed(pad(x, (0, 0, 0, 4))))),
        embed=nn.Linear(8, 32),
        head=nn.Linear(32, 10),
    )
    nn.init.zeros_(model.embed.bias)

    def loss(steps, scores):
        return -scores[:, :steps].log_softmax(-1)[..., 0].mean()

    assert summary(diagnose(model, rows)) == [("warning", "exploding")]
    assert diagnose(model, rows, loss=partial(loss, 8)).findings == ()
    report = diagnose(model, rows, loss=partial(loss, 12))
    assert summary(report) == [("error", "exploding")]


def test_padding_does_not_excuse_a_chaotic_body(rows):
    model = padded(cosine, None)
    model.head = nn.Sequential(nn.Linear(12 * 32, 64), batch_normed(40))
    assert summary(diagnose(model, rows)) == [("error", "exploding")]
