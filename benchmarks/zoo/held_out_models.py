"""Tiny architectures for the held-out starts, each at its conventional start."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, silu

from benchmarks.zoo.architectures import Init, constant, he, normal, refill
from benchmarks.zoo.tasks import VOCABULARY
from benchmarks.zoo.wired import Wired, matrices
from initlab.models import mlp


def _holding(model: nn.Module, **values: Tensor) -> nn.Module:
    for name, value in values.items():
        model.register_parameter(name, nn.Parameter(value))
    return model


def vit() -> nn.Module:
    """A vision transformer on four patches, read out from a class token."""

    def run(m: Any, images: Tensor) -> Any:
        patches = m.patch(images).flatten(2).mT
        x = torch.cat([m.token.expand(len(images), 1, -1), patches], 1)
        return m.head(m.norm(m.block(x + m.position)[:, 0]))

    block = nn.TransformerEncoderLayer(
        32, 2, 64, 0.0, "gelu", batch_first=True, norm_first=True
    )
    patch, head = nn.Conv2d(1, 32, 4, 4), nn.Linear(32, 10)
    model = Wired(run, patch=patch, block=block, norm=nn.LayerNorm(32), head=head)
    return _holding(model, token=torch.zeros(32), position=0.02 * torch.randn(5, 32))


def convnext() -> nn.Module:
    """Two ConvNeXt blocks with LayerScale, on a grid of four patches."""

    def run(m: Any, x: Tensor) -> Any:
        update = m.mlp(m.norm(m.spatial(x).movedim(1, -1)))
        return x + (m.gamma * update).movedim(-1, 1)

    def block() -> nn.Module:
        spatial = nn.Conv2d(16, 16, 3, padding=1, groups=16)
        wide = mlp([16, 64, 16], nn.GELU)
        model = Wired(run, spatial=spatial, norm=nn.LayerNorm(16), mlp=wide)
        return _holding(model, gamma=torch.full((16,), 1e-6))

    body = nn.Sequential(nn.Conv2d(1, 16, 4, 4), block(), block(), nn.Flatten())
    model = nn.Sequential(body, nn.LayerNorm(64), nn.Linear(64, 10))
    return refill(matrices(model, normal(0.02)), {"bias": constant(0)})


def squeeze_excitation() -> nn.Module:
    """A residual block whose channels are gated by their own means."""

    def run(m: Any, x: Tensor) -> Any:
        update = m.branch(x)
        gate = m.excite(m.squeeze(update.mean((2, 3))).relu()).sigmoid()
        return (x + gate[..., None, None] * update).relu()

    def conv(channels: int, stride: int = 1) -> nn.Module:
        layer = nn.Conv2d(channels, 8, 3, stride, 1, bias=False)
        return nn.Sequential(matrices(layer, he), nn.BatchNorm2d(8))

    branch = nn.Sequential(conv(8), nn.ReLU(), conv(8))
    block = Wired(run, branch=branch, squeeze=nn.Linear(8, 4), excite=nn.Linear(4, 8))
    return nn.Sequential(conv(1, 2), nn.ReLU(), block, nn.Flatten(), nn.Linear(128, 10))


def variational() -> nn.Module:
    """A classifier that samples its code as a variational autoencoder does."""

    def run(m: Any, x: Tensor) -> Any:
        hidden = m.encode(x).relu()
        std = (m.log_variance(hidden) / 2).exp()
        return m.decode(m.mean(hidden) + std * torch.randn_like(std))

    return Wired(
        run,
        encode=nn.Linear(64, 64),
        mean=nn.Linear(64, 16),
        log_variance=nn.Linear(64, 16),
        decode=mlp([16, 64, 10]),
    )


def graph(normalized: bool = True) -> nn.Module:
    """Three graph convolutions, in which each row of a digit adjoins the next."""

    def run(m: Any, x: Tensor) -> Any:
        for layer in m.layers:
            x = (m.adjacency @ layer(x)).relu()
        return m.head(x.flatten(1))

    adjacency = torch.ones(8, 8).triu(-1).tril(1)
    if normalized:
        scale = adjacency.sum(1).rsqrt()
        adjacency = scale[:, None] * adjacency * scale
    layers = nn.ModuleList(nn.Linear(n, 48, bias=False) for n in (8, 48, 48))
    model = Wired(run, layers=layers, head=nn.Linear(8 * 48, 10))
    model.register_buffer("adjacency", adjacency)
    return matrices(model, nn.init.xavier_uniform_)


def wavenet() -> nn.Module:
    """Gated dilated convolutions, whose skip outputs are summed at the last step."""

    def run(m: Any, rows: Tensor) -> Any:
        x, skips = m.enter(rows), []
        for gap, layer in zip((1, 2, 4), m.layers, strict=True):
            # At this size, a matrix product is faster than a dilated Conv1d.
            taps = torch.cat([x[:, :-gap], x[:, gap:]], -1)
            signal, gate = layer["dilated"](taps).chunk(2, -1)
            update = layer["mix"](signal.tanh() * gate.sigmoid())
            x = x[:, gap:] + update
            skips.append(update[:, -1])
        return m.head(torch.stack(skips).sum(0).relu())

    layers = nn.ModuleList(
        nn.ModuleDict({"dilated": nn.Linear(48, 48), "mix": nn.Linear(24, 24)})
        for _ in range(3)
    )
    model = Wired(run, enter=nn.Linear(8, 24), layers=layers, head=nn.Linear(24, 10))
    return matrices(model, nn.init.xavier_uniform_)


def unrolled() -> nn.Module:
    """A ReLU recurrence written as a loop, starting from the identity."""

    def run(m: Any, rows: Tensor) -> Any:
        state = rows.new_zeros(len(rows), 48)
        for drive in m.read(rows).unbind(1):
            state = (drive + state @ m.recurrence).relu()
        return m.head(state)

    model = Wired(run, read=nn.Linear(8, 48), head=nn.Linear(48, 10))
    return _holding(model, recurrence=torch.eye(48))


def llama() -> nn.Module:
    """One causal block with RMSNorm, SwiGLU and attention written out."""

    def run(m: Any, tokens: Tensor) -> Any:
        x = m.embed(tokens)
        q, k, v = m.qkv(m.first_norm(x)).chunk(3, -1)
        future = torch.full((8, 8), -math.inf).triu(1)
        x = x + m.out((q @ k.mT / math.sqrt(32) + future).softmax(-1) @ v)
        gate, up = m.widen(m.second_norm(x)).chunk(2, -1)
        return m.head(m.last_norm(x + m.narrow(silu(gate) * up)))

    shapes = {
        "qkv": (32, 96),
        "out": (32, 32),
        "widen": (32, 128),
        "narrow": (64, 32),
        "head": (32, VOCABULARY),
    }
    model = Wired(
        run,
        embed=nn.Embedding(VOCABULARY, 32),
        **{name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()},
        **{f"{place}_norm": nn.RMSNorm(32) for place in ("first", "second", "last")},
    )
    return matrices(model, normal(0.02))


def perceiver() -> nn.Module:
    """Four learned latents that attend to the rows of a digit."""

    def run(m: Any, rows: Tensor) -> Any:
        x = m.norm(gelu(m.embed(rows) + m.position))
        latents = m.latents.expand(len(rows), -1, -1)
        latents = latents + m.attend(m.query_norm(latents), x, x, need_weights=False)[0]
        return m.head((latents + m.mlp(latents)).mean(1))

    model = Wired(
        run,
        embed=nn.Linear(8, 32),
        norm=nn.LayerNorm(32),
        query_norm=nn.LayerNorm(32),
        attend=nn.MultiheadAttention(32, 2, batch_first=True),
        mlp=nn.Sequential(nn.LayerNorm(32), *mlp([32, 32, 32], nn.GELU)),
        head=nn.Linear(32, 10),
    )
    latents, position = 0.02 * torch.randn(4, 32), torch.randn(8, 32)
    return _holding(model, latents=latents, position=position)


def film(offset: float = 1.0) -> nn.Module:
    """The first input scales and shifts the features of the other three."""

    def run(m: Any, x: Tensor) -> Any:
        condition, hidden = x[:, :1], x[:, 1:]
        for layer, generator in zip(m.layers, m.generators, strict=True):
            scale, shift = generator(condition).chunk(2, 1)
            hidden = ((offset + scale) * layer(hidden) + shift).relu()
        return m.head(hidden)

    generators = nn.ModuleList(nn.Linear(1, 64) for _ in range(2))
    return Wired(
        run,
        layers=nn.ModuleList(nn.Linear(n, 32) for n in (3, 32)),
        generators=refill(generators, {"": constant(0)}),
        head=nn.Linear(32, 1),
    )


def fourier(spread: float = 2.0) -> nn.Module:
    """An MLP on sines and cosines of fixed random frequencies."""

    def run(m: Any, x: Tensor) -> Any:
        phase = 2 * math.pi * x * m.frequencies
        return m.mlp(torch.cat([phase.sin(), phase.cos()], 1))

    model = Wired(run, mlp=mlp([64, 32, 32, 1]))
    model.register_buffer("frequencies", spread * torch.randn(32))
    return model


def deep_sets(pool: Callable[[Tensor, int], Tensor] = torch.mean) -> nn.Module:
    """Treats a digit as a set of rows, each tagged with its place."""

    def run(m: Any, rows: Tensor) -> Any:
        tagged = torch.cat([rows, torch.eye(8).expand_as(rows)], -1)
        return m.decode(pool(m.encode(tagged), 1))

    encode, decode = mlp([16, 64, 64], init=he), mlp([64, 64, 10], init=he)
    return Wired(run, encode=encode, decode=decode)


def maxout() -> nn.Module:
    """Five layers whose units each keep the largest of four linear pieces."""

    def layer(inputs: int) -> nn.Module:
        return Wired(
            lambda m, x: m.pieces(x).unflatten(1, (32, 4)).amax(-1),
            pieces=nn.Linear(inputs, 128),
        )

    return nn.Sequential(*map(layer, (64, 32, 32, 32, 32)), nn.Linear(32, 10))


def state_space() -> nn.Module:
    """A diagonal linear recurrence over 64 pixels, read at its last step."""

    def run(m: Any, pixels: Tensor) -> Any:
        exponent = torch.arange(63.0, -1, -1)[:, None] * m.log_step.exp()
        envelope = m.log_step.exp().sqrt() * (m.decay * exponent).exp()
        phase = m.frequency * exponent
        kernel = torch.cat([envelope * phase.cos(), envelope * phase.sin()], 1)
        return m.readout(pixels @ kernel)

    readout = nn.Sequential(nn.LayerNorm(64), *mlp([64, 64, 10], nn.GELU))
    return _holding(
        Wired(run, readout=readout),
        decay=torch.full((32,), -0.5),
        frequency=math.pi * torch.arange(32.0),
        log_step=torch.empty(32).uniform_(math.log(0.01), math.log(0.1)),
    )


def adapters(down: Init, up: Init) -> nn.Module:
    """Bottleneck adapters, the only trainable parts of a frozen MLP."""

    def adapter() -> nn.Module:
        model = Wired(
            lambda m, x: x + m.up(gelu(m.down(x))),
            down=nn.Linear(64, 16),
            up=nn.Linear(16, 64),
        )
        return refill(
            model, {"down.weight": down, "up.weight": up, "bias": constant(0)}
        )

    body = mlp([64, 64, 64, 10], init=he).requires_grad_(False)
    return body.insert(4, adapter()).insert(2, adapter())
