"""Noise, masks and distributions, which are neither weights nor data."""

from functools import partial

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
        lambda mean: mean + mean.data.new(mean.size()).normal_(),
        lambda mean: mean + torch.normal(0, 1, mean.shape),
        lambda mean: mean + Normal(0.0, 1.0).sample(mean.shape),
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


def test_several_samples_of_each_example_are_not_taken_for_examples(x):
    model = Net(
        lambda m, x: m.head(Normal(m.encode(x), 1).rsample((5,))),
        encode=refill(plain(2), {"": normal(0.1)}).requires_grad_(False),
        head=nn.Linear(10, 4),
    )
    assert diagnose(model, x).findings == ()


def test_a_draw_around_a_signal_is_still_that_signal(x):
    model = Net(
        lambda m, x: m.head(torch.normal(m.encode(x), 0.1) + x[:1, :10]),
        encode=plain(2).requires_grad_(False),
        head=nn.Linear(10, 4),
    )
    assert diagnose(model, x).findings == ()


def test_a_constant_spread_beside_a_random_mean_is_no_symmetry(x):
    def layer():
        return Net(
            lambda m, x: m.mean(x) + m.spread(x * x).sqrt() * torch.randn_like(x),
            mean=nn.Linear(64, 64),
            spread=refill(nn.Linear(64, 64), {"": constant(1e-4)}),
        )

    assert diagnose(nn.Sequential(layer(), layer(), layer()), x).ok


def test_a_constant_tower_beside_a_random_one_is_symmetric(x):
    def run(m, x):
        both = x, x
        for pair in zip(m.one, m.other, strict=True):
            both = [layer(signal) for layer, signal in zip(pair, both, strict=True)]
        return both

    other = refill(plain(6, None), {"weight": constant(0.05)})
    report = diagnose(Net(run, one=plain(6), other=other), x)
    assert summary(report) == [("error", "symmetric")]


def test_noise_that_joins_a_frozen_code_is_the_signal(x):
    model = Net(
        lambda m, x: m.denoise((code := m.encode(x) / 1000) + torch.randn_like(code)),
        encode=nn.Linear(64, 64).requires_grad_(False),
        denoise=plain(3),
    )
    assert diagnose(model, x).findings == ()


def test_noise_may_be_drawn_inside_vmap(x):
    def run(m, x):
        code = m.encode(x)
        noisy = torch.vmap(lambda c: c + torch.randn_like(c), randomness="different")
        return m.head(noisy(code.expand(3, -1, -1)).mean(0))

    assert diagnose(Net(run, encode=plain(2), head=nn.Linear(10, 4)), x).ok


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
    inputs, targets = unusual.BRANCHES.draw()
    loss = partial(unusual.BRANCHES.loss_against, targets)
    report = diagnose(unusual.mixture(constant(0)), inputs, loss=loss)
    assert summary(report) == [("error", "symmetric")]
    assert diagnose(unusual.mixture(normal(0.1)), inputs, loss=loss).findings == ()


def test_the_components_may_come_from_separate_heads(x):
    heads = nn.ModuleList(nn.Linear(64, 5) for _ in range(3))
    model = Net(lambda m, x: [head(x) for head in m.heads], heads=heads)

    def loss(parts):
        return unusual.BRANCHES.loss(torch.cat(parts, 1), 2 * x[:, :1])

    report = diagnose(refill(model, {"": constant(0)}), x, loss=loss)
    assert summary(report) == [("error", "symmetric")]


def two_tags(scores):
    tags = (torch.arange(32)[:, None] < 9) & (torch.arange(100) < 2)
    return nn.functional.binary_cross_entropy_with_logits(scores, tags.float())


@pytest.mark.parametrize(
    "loss",
    [
        torch.sum,
        two_tags,
        lambda y: nn.functional.cross_entropy(y, torch.arange(32) % 3),
    ],
)
def test_outputs_that_the_batch_does_not_tell_apart_are_no_clones(x, loss):
    model = refill(mlp([64, 64, 100]), {"2.weight": constant(0), "2.bias": constant(0)})
    assert diagnose(model, x, loss=loss).findings == ()


def test_zero_heads_under_an_absolute_error_are_no_mixture(x):
    model = Net(lambda m, x: (m.a(x), m.b(x)), a=nn.Linear(64, 4), b=nn.Linear(64, 4))

    def loss(boxes):
        return sum((box - 1 - torch.rand(32, 4)).abs().mean() for box in boxes)

    assert diagnose(refill(model, {"": constant(0)}), x, loss=loss).findings == ()


def attend(p, by_name):
    def run(m, x):
        fused = partial(nn.functional.scaled_dot_product_attention, x, x, x)
        return fused(dropout_p=p) if by_name else fused(None, p)

    return Net(run)


def recur(kind, packed, p):
    def run(m, x):
        if packed:
            x = nn.utils.rnn.pack_sequence([*x])
        y, _ = m.rnn(x)
        return nn.utils.rnn.pad_packed_sequence(y, True)[0] if packed else y

    return Net(run, rnn=kind(8, 8, 2, batch_first=True, dropout=p))


@pytest.mark.parametrize(
    "noisy",
    [
        partial(attend, by_name=True),
        partial(attend, by_name=False),
        partial(nn.TransformerEncoderLayer, 8, 2, 16, batch_first=True),
        *(partial(recur, k, p) for k in (nn.RNN, nn.LSTM, nn.GRU) for p in (0, 1)),
        nn.AlphaDropout,
        nn.FeatureAlphaDropout,
        lambda p: nn.RReLU(0.25 - p / 2, 0.25 + p / 2),
    ],
)
def test_noise_inside_a_fused_function_is_not_taken_for_signal(x, noisy):
    def report(p):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), noisy(p), nn.Linear(8, 4))
        return diagnose(model, x.view(32, 8, 8))

    with_noise, without = report(0.5), report(0.0)
    assert with_noise.layers[-1].variation == pytest.approx(
        without.layers[-1].variation
    )
    assert "dropout" in " ".join(with_noise.unseen)


def test_attention_without_its_dropout_can_still_be_differentiated_twice(x):
    def run(m, x):
        energy = m.block(x.requires_grad_()).pow(3).sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0]

    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    assert diagnose(Net(run, block=block), x.view(32, 8, 8)).ok
