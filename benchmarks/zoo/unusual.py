"""Padding, sampling, several outputs and other things that hide or mimic a fault."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.zoo import architectures as a
from benchmarks.zoo import tasks as t
from benchmarks.zoo.architectures import Init, constant, he, normal, plain, refill
from benchmarks.zoo.labels import Case
from benchmarks.zoo.wired import Wired
from initlab.models import linears, mlp


def padded(normalize: Callable[[Tensor], Tensor], bias: Init | None) -> nn.Module:
    """Read a digit's eight rows, and four of padding, each normalized by itself."""

    def run(m: Any, rows: Tensor) -> Any:
        features = normalize(m.embed(nn.functional.pad(rows, (0, 0, 0, 4))))
        return m.head(features.flatten(1))

    embed = nn.Linear(8, 32, bias=bias is not None)
    if bias is not None:
        bias(embed.bias)
    return Wired(run, embed=embed, head=nn.Linear(12 * 32, 10))


def class_token(std: float, gain: float = 1e-5) -> nn.Module:
    """A learned token that sees the input only through a LayerScale, as in CaiT."""
    model = Wired(
        lambda m, x: m.head(m.token + m.gain * m.body(x)),
        body=mlp([64] * 3),
        head=nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 10)),
    )
    model.token = nn.Parameter(std * torch.randn(64))
    model.gain = nn.Parameter(torch.full((64,), gain))
    return model


def bert_classifier(width: int, std: float) -> nn.Module:
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig()
    config.update({"hidden_size": width, "intermediate_size": 2 * width})
    config.update({"num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 16})
    config.update({"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0})
    config.initializer_range = std
    model: nn.Module = BertForSequenceClassification(config)
    return model


def keyword() -> tuple[Tensor, Tensor]:
    """After a class token, one of seven words gives the label."""
    tokens, labels = torch.randint(4, 12, (t.BATCH, 8)), torch.randint(2, (t.BATCH,))
    tokens[:, 0], tokens[:, 3] = 1, 2 + labels
    return tokens, labels


def two_towers(init: Init | None) -> nn.Module:
    return Wired(
        lambda m, x: (m.deep(x), m.shallow(x)), deep=plain(12, init), shallow=plain(2)
    )


def sampled_code(init: Init | None) -> nn.Module:
    def run(m: Any, x: Tensor) -> Any:
        mean, log_std = m.encode(x).chunk(2, 1)
        code = torch.distributions.Normal(mean, (log_std / 4).exp(), False)
        return m.head(code.rsample())

    return Wired(run, encode=mlp([64] * 13, init=init), head=nn.Linear(32, 10))


class Bayesian(nn.Module):
    """A linear layer whose weight is drawn anew at each call."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.mean = layer.weight
        self.log_std = nn.Parameter(torch.full_like(layer.weight, -7))

    def forward(self, x: Tensor) -> Tensor:
        noise = torch.randn(self.mean.shape, device=x.device)
        return nn.functional.linear(x, self.mean + self.log_std.exp() * noise)


def bayesian(init: Init) -> nn.Module:
    layers = (Bayesian(m) if isinstance(m, nn.Linear) else m for m in plain(6, init))
    return nn.Sequential(*layers)


def bounded(std: float) -> nn.Module:
    body = refill(mlp([4, 32, 32, 1], init=he), {"4.weight": normal(std)})
    return Wired(lambda m, x: 2 * m.body(x).tanh(), body=body)


def zero_gains(count: int, gain: float = 0) -> nn.Module:
    model = plain(count + 1, None, a.then(partial(nn.LayerNorm, 64), nn.Tanh))
    return refill(model, {".0.weight": constant(gain)})


def layer_scales(count: int, gain: float = 0) -> nn.Module:
    """Multiply each tanh layer by a learned gain, with no skip connection."""

    def layer() -> nn.Module:
        model = Wired(lambda m, x: m.gain * m.body(x).tanh(), body=nn.Linear(64, 64))
        model.gain = nn.Parameter(torch.full((64,), float(gain)))
        return model

    return nn.Sequential(*(layer() for _ in range(count)), nn.Linear(64, 10))


def one_sided(stack: Callable[[int], nn.Module], depth: int) -> nn.Module:
    """Draw positive weights, scaled so that each unit's add up to about one."""
    model = stack(depth)
    for layer in linears(model):
        nn.init.uniform_(layer.weight, 0, 2 / layer.in_features)
    return model


def mixture(init: Init) -> nn.Module:
    """Give the weights, means and log deviations of five Gaussians."""
    return refill(mlp([1, 32, 15], nn.Tanh), {"2.weight": init, "2.bias": constant(0)})


def _two_branches() -> tuple[Tensor, Tensor]:
    x, sign, noise = torch.randn(3, t.BATCH, 1)
    return x, 0.3 * x + sign.sign() + 0.1 * noise


def _excess_surprise(output: Tensor, y: Tensor) -> Tensor:
    """Return the negative log-likelihood, less that of the true two components."""
    weights, mean, log_std = output.chunk(3, 1)
    each = weights.log_softmax(1) - log_std - ((y - mean) / log_std.exp()) ** 2 / 2
    return -each.logsumexp(1).mean() - math.log(2 * 0.1) - 0.5


def _both(outputs: tuple[Tensor, Tensor], labels: Tensor) -> Tensor:
    return (t.DIGITS.loss(outputs[0], labels) + t.DIGITS.loss(outputs[1], labels)) / 2


def raw_column(top: float, x: Tensor) -> Tensor:
    return torch.cat([top * torch.rand(len(x), 1), x[:, 1:]], 1)


def scaled_as_one(top: float, x: Tensor) -> Tensor:
    """Standardize data that have a raw column, with one divisor for all features."""
    raw = raw_column(top, x)
    centred = raw - raw.mean(0)
    return centred / centred.std()


def _to_length_five(rows: Tensor, eps: float) -> Tensor:
    return 5 * nn.functional.normalize(rows, dim=-1, eps=eps)


def _distant_product(offset: float) -> tuple[Tensor, Tensor]:
    x, y = t.PRODUCT.draw()
    return x, y + offset


BRANCHES = t.Task(_two_branches, _excess_surprise, math.log(5))
NEAR = Case("targets + 0", partial(mlp, [4, 32, 32, 1], init=he), t.PRODUCT)


def family(
    name: str, make: Callable[[Any], nn.Module], task: t.Task, **starts: object
) -> Iterator[Case]:
    """Yield one model with each start, of which the first is sound."""
    sound = None
    for start, argument in starts.items():
        case = Case(f"{name}, {start}", partial(make, argument), task, sound)
        sound = sound or case
        yield case


def _cases() -> Iterator[Case]:
    for eps in (1e-2, 1e-3, 1e-4, 1e-12):
        make = partial(padded, partial(_to_length_five, eps=eps))
        name = f"bias on padding, epsilon {eps}"
        yield from family(name, make, t.ROWS, none=None, zero=constant(0))
    sound = Case("class token, gain 1", partial(class_token, 0.02, 1.0))
    for std in (0.02, 1, 3, 10, 100):
        yield Case(f"class token of std {std}", partial(class_token, std), sound=sound)
    for name, stack in {"ReLU": plain, "BatchNorm": a.batch_normed}.items():
        sound = Case(f"{name}, standard columns", partial(stack, 3))
        for depth in (2, 3, 4, 6):
            twin = Case(f"{name} {depth}, both signs", partial(stack, depth))
            make = partial(one_sided, stack, depth)
            yield Case(f"{name} {depth}, positive weights", make, sound=twin)
        for top in (30, 100, 300, 1000):
            task = t.digits(partial(raw_column, top))
            yield Case(f"{name}, one column up to {top}", sound.make, task, sound)
            task = t.digits(partial(scaled_as_one, top))
            yield Case(f"{name}, column of {top}, rescaled", sound.make, task, sound)
    words = t.Task(keyword, t.DIGITS.loss, math.log(2))
    for width in (32, 64, 128):
        make, name = partial(bert_classifier, width), f"BERT classifier, width {width}"
        yield from family(name, make, words, LeCun=width**-0.5, default=0.02)
    both = replace(t.DIGITS, loss=_both)
    yield from family("two outputs", two_towers, both, He=he, default=None)
    yield from family("sampled code", sampled_code, t.DIGITS, He=he, default=None)
    yield from family("Bayesian", bayesian, t.DIGITS, He=he, small=normal(0.01))
    yield from family("tanh output", bounded, t.PRODUCT, small=0.1, large=10)
    for offset in (10, 30, 100, 1000):
        task = replace(t.PRODUCT, draw=partial(_distant_product, offset))
        yield Case(f"targets + {offset}", NEAR.make, task, NEAR)
    for gains in (2, 3, 4):
        make = partial(zero_gains, gains)
        yield from family(f"{gains} LayerNorm gains", make, t.DIGITS, one=1, zero=0)
    for gains in (1, 2, 3):
        make, name = partial(layer_scales, gains), f"{gains} bare gains"
        yield from family(name, make, t.DIGITS, one=1, tiny=1e-5, zero=0)
    yield from family(
        "mixture", mixture, BRANCHES, random=normal(0.1), zero=constant(0)
    )


CASES = [*_cases()]
