"""Tiny architectures with gates, concatenations and other less common wiring."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.zoo import tasks as t
from benchmarks.zoo.architectures import Init, constant, refill
from initlab.models import mlp


class Wired(nn.Module):
    """Named parts, and a function that runs them."""

    def __init__(self, run: Callable[[Any, Tensor], Any], **parts: nn.Module) -> None:
        super().__init__()
        self.run = run
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x: Tensor) -> Any:
        return self.run(self, x)


def matrices(model: nn.Module, init: Init) -> nn.Module:
    for parameter in model.parameters():
        if parameter.dim() > 1:
            init(parameter)
    return model


def mixer() -> nn.Module:
    def block() -> nn.Module:
        def run(m: Any, x: Tensor) -> Tensor:
            x = x + m.tokens(m.norm(x).mT).mT
            return torch.add(x, m.channels(x))

        channels = nn.Sequential(nn.LayerNorm(32), *mlp([32, 32, 32], nn.GELU))
        tokens = mlp([8, 16, 8], nn.GELU)
        return Wired(run, norm=nn.LayerNorm(32), tokens=tokens, channels=channels)

    body = nn.Sequential(nn.Linear(8, 32), block(), block())
    return Wired(
        lambda m, x: m.head(m.body(x).mean(1)), body=body, head=nn.Linear(32, 10)
    )


def highway(bias: float) -> nn.Module:
    def layer() -> nn.Module:
        gate = refill(nn.Linear(64, 64), {"bias": constant(bias)})
        return Wired(
            lambda m, x: x.lerp(m.change(x).tanh(), m.gate(x).sigmoid()),
            change=nn.Linear(64, 64),
            gate=gate,
        )

    return nn.Sequential(*(layer() for _ in range(10)), nn.Linear(64, 10))


def gated(depth: int) -> nn.Module:
    layers = [m for _ in range(depth) for m in (nn.Linear(64, 128), nn.GLU())]
    return nn.Sequential(*layers, nn.Linear(64, 10))


def dense() -> nn.Module:
    layers = [
        Wired(lambda m, x: torch.cat([x, m.grow(x).relu()], 1), grow=nn.Linear(n, 8))
        for n in range(16, 96, 8)
    ]
    return nn.Sequential(nn.Linear(64, 16), *layers, nn.Linear(96, 10))


def separable(depth: int, norm: Callable[[], nn.Module]) -> nn.Module:
    def block() -> list[nn.Module]:
        spatial = nn.Conv1d(32, 32, 3, padding=1, groups=32)
        return [spatial, nn.Conv1d(32, 32, 1), norm(), nn.SiLU()]

    body = [module for _ in range(depth) for module in block()]
    return nn.Sequential(nn.Conv1d(8, 32, 1), *body, nn.Flatten(), nn.Linear(256, 10))


def autoencoder() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 4, 2, 1), nn.ELU(), nn.Conv2d(8, 16, 4, 2, 1), nn.ELU()),
        *(
            nn.ConvTranspose2d(16, 8, 4, 2, 1),
            nn.ELU(),
            nn.ConvTranspose2d(8, 1, 4, 2, 1),
        ),
    )


def modulated(blocks: int = 2, width: int = 32) -> nn.Module:
    def block() -> nn.Module:
        return Wired(
            lambda m, x: x + m.gate(x) * m.branch(x),
            gate=refill(nn.Linear(width, width), {"": constant(0)}),
            branch=mlp([width] * 3, nn.SiLU),
        )

    head = refill(nn.Linear(width, 1), {"": constant(0)})
    return nn.Sequential(nn.Linear(4, width), *(block() for _ in range(blocks)), head)


def tagger(kind: Callable[..., nn.Module], fills: dict[str, Init]) -> nn.Module:
    return Wired(
        lambda m, tokens: m.head(m.rnn(m.embed(tokens))[0]),
        embed=nn.Embedding(t.VOCABULARY, 32),
        rnn=refill(kind(32, 32, 2, batch_first=True), fills),
        head=nn.Linear(32, t.VOCABULARY),
    )


def factorized(init: Init) -> nn.Module:
    pair = nn.Embedding(t.VOCABULARY, 32), nn.Linear(32, t.VOCABULARY)
    return matrices(nn.Sequential(*pair), init)


def language_model(family: str, std: float = 0.02) -> nn.Module:
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = AutoConfig.for_model(
        family, vocab_size=t.VOCABULARY, num_attention_heads=2, **sizes
    )
    config.initializer_range = std
    model: nn.Module = AutoModelForCausalLM.from_config(config)
    return model
