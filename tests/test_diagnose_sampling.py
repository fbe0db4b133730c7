"""Noise, masks and distributions, which are neither weights nor data."""

import pytest
import torch
from nets import Net, summary
from torch import nn
from torch.distributions import Categorical, Independent, Normal

from benchmarks.zoo import unusual
from benchmarks.zoo.architectures import constant, he, normal, plain, refill
from initlab import diagnose
from initlab.models import mlp

VANISHING = [("error", "vanishing")]


@pytest.mark.parametrize(("init", "expected"), [(he, []), (None, VANISHING)])
@pytest.mark.parametrize(
    "sample",
    [
        lambda mean: Normal(mean, 1).rsample(),
        lambda mean: mean + torch.randn(mean.shape).to(mean) / 2,
        lambda mean: torch.randn_like(mean).mul_(0.5).add_(mean),
        lambda mean: mean + torch.empty_like(mean).normal_(),
    ],
)
def test_no_way_of_sampling_hides_a_dead_encoder(x, sample, init, expected):
    model = Net(
        lambda m, x: m.head(sample(m.encode(x))),
        encode=plain(12, init),
        head=nn.Linear(10, 4),
    )
    report = diagnose(model, x)
    assert summary(report) == expected and "sampling" in " ".join(report.unseen)


def test_a_generator_may_draw_its_own_input(x):
    model = Net(
        lambda m, n: m.body(torch.randn(n, 64) * m.std),
        std=nn.Parameter(torch.ones(64)),
        body=plain(4),
    )
    assert diagnose(model, 32).findings == ()


@pytest.mark.parametrize(
    ("std", "expected"),
    [(0.18, []), (0.01, VANISHING), (100, [("error", "exploding")])],
)
@pytest.mark.parametrize(
    "alter",
    [
        lambda m: m.w + m.spread * torch.randn_like(m.spread),
        lambda m: m.w + m.spread * torch.randn(64).outer(torch.randn(64)),
        lambda m: m.w * m.mask,
        lambda m: m.w.masked_fill(torch.eye(64).bool(), 0),
        lambda m: m.w * torch.tensor(0.9),
    ],
)
def test_a_sampled_or_masked_weight_is_still_a_weight(x, alter, std, expected):
    def layer():
        return Net(
            lambda m, x: nn.functional.linear(x.relu(), alter(m)),
            w=nn.Parameter(std * torch.randn(64, 64)),
            spread=nn.Parameter(torch.full((64, 64), 1e-3)),
            mask=torch.rand(64, 64) < 0.9,
        )

    assert summary(diagnose(nn.Sequential(*(layer() for _ in range(6))), x)) == expected


def test_data_written_into_a_fresh_tensor_are_still_data(x):
    def run(m, x):
        rows = torch.empty(x.shape)
        rows[:, :].copy_(x)
        return m.body(rows + m.offsets)

    model = Net(run, offsets=nn.Parameter(torch.zeros(32, 64)), body=plain(12, None))
    assert summary(diagnose(model, x)) == VANISHING


@pytest.mark.parametrize(
    "wrap",
    [lambda y: Categorical(logits=y), lambda y: Independent(Normal(y, 1), 1)],
)
def test_a_distribution_is_an_output(x, wrap):
    model = Net(lambda m, x: (wrap(m.actor(x)), m.critic(x)), actor=plain(3))
    model.critic = plain(2)
    assert diagnose(model, x).findings == ()
    refill(model.actor, {"": constant(0)})
    assert summary(diagnose(model, x)) == [("error", "no-gradient")]


def test_equal_components_of_a_mixture_are_clones(x):
    case = next(case for case in unusual.CASES if case.name == "mixture, zero")
    inputs, targets = case.task.draw()

    def loss(output):
        return case.task.loss(output, targets)

    report = diagnose(unusual.mixture(constant(0)), inputs, loss=loss)
    assert summary(report) == [("error", "symmetric")]
    assert diagnose(unusual.mixture(normal(0.1)), inputs, loss=loss).findings == ()


@pytest.mark.parametrize(
    "loss", [torch.sum, lambda y: nn.functional.cross_entropy(y, torch.arange(32) % 3)]
)
def test_outputs_that_the_batch_does_not_tell_apart_are_no_clones(x, loss):
    model = refill(mlp([64, 64, 100]), {"2.weight": constant(0), "2.bias": constant(0)})
    assert diagnose(model, x, loss=loss).findings == ()
