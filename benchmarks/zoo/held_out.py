"""Starts that were chosen without seeing the diagnosis or how the faulty ones train."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

from benchmarks.zoo import held_out_models as m
from benchmarks.zoo import tasks as t
from benchmarks.zoo.architectures import Init, constant, he, lecun, normal, refill
from benchmarks.zoo.labels import Case
from benchmarks.zoo.wired import matrices

Make = Callable[[], nn.Module]
zero, randn = constant(0), normal(1)
he_by_fan_out: Init = partial(nn.init.kaiming_normal_, mode="fan_out")


def _redrawn(make: Make, init: Init) -> Make:
    return lambda: matrices(make(), init)


def _filled(make: Make, init: Init, *endings: str) -> Make:
    return lambda: refill(make(), dict.fromkeys(endings, init))


def _family(sound: Case, others: dict[str, Make | t.Task]) -> Iterator[Case]:
    """Yield a sound start, then twins that differ in their model or their inputs."""
    yield sound
    for change, other in others.items():
        make, task = (
            (sound.make, other) if isinstance(other, t.Task) else (other, sound.task)
        )
        yield Case(f"{sound.name}, {change}", make, task, sound)


def _like_bytes(*shape: int) -> t.Task:
    """The digits, with about the mean and spread of pixels that run to 255."""
    return t.digits(lambda x: (80 + 60 * x).view(-1, *shape))


FAMILIES: dict[Case, dict[str, Make | t.Task]] = {
    Case("ViT", m.vit, t.IMAGES): {
        "randn token and positions": _filled(m.vit, randn, "token", "position"),
        "std 0.02": _redrawn(m.vit, normal(0.02)),
        "byte pixels": _like_bytes(1, 8, 8),
    },
    Case("ConvNeXt", m.convnext, t.IMAGES): {
        "LayerScale of 1": _filled(m.convnext, constant(1), "gamma"),
        "randn": _redrawn(m.convnext, randn),
    },
    Case("SE-ResNet", m.squeeze_excitation, t.IMAGES): {
        "zero excitation": _filled(
            m.squeeze_excitation, zero, "squeeze.weight", "excite.weight"
        ),
        "every gamma zero": _filled(m.squeeze_excitation, zero, "1.weight"),
        "gammas of mean 0, std 0.02": _filled(
            m.squeeze_excitation, normal(0.02), "1.weight"
        ),
    },
    Case("variational", m.variational): {
        "randn": _redrawn(m.variational, randn),
        "std 0.01": _redrawn(m.variational, normal(0.01)),
        "pixels up to 16": t.digits(lambda x: 5 + 4 * x),
    },
    Case("GCN", m.graph, t.ROWS): {
        "unnormalized adjacency": partial(m.graph, normalized=False),
        "torch.rand": _redrawn(m.graph, nn.init.uniform_),
    },
    Case("WaveNet", m.wavenet, t.ROWS): {
        "zero mixing layers": _filled(m.wavenet, zero, "mix.weight", "mix.bias"),
        "std 0.02": _redrawn(m.wavenet, normal(0.02)),
        "randn": _redrawn(m.wavenet, randn),
    },
    Case("IRNN", m.unrolled, t.ROWS): {
        "randn recurrence": _filled(m.unrolled, randn, "recurrence"),
        "std 0.01": _redrawn(m.unrolled, normal(0.01)),
    },
    Case("Llama block", m.llama, t.TOKENS): {
        "zero output projections": _filled(
            m.llama, zero, "out.weight", "narrow.weight", "head.weight"
        ),
        "zero RMSNorm gains": _filled(m.llama, zero, "norm.weight"),
        "randn": _redrawn(m.llama, randn),
    },
    Case("Perceiver", m.perceiver, t.ROWS): {
        "zero latents": _filled(m.perceiver, zero, "latents"),
        "randn attention": _filled(
            m.perceiver, randn, "in_proj_weight", "out_proj.weight"
        ),
    },
    Case("FiLM", m.film, t.PRODUCT): {
        "scale without its 1": partial(m.film, offset=0),
        "He everywhere": _redrawn(m.film, he),
    },
    Case("Fourier features", m.fourier, t.WAVE): {
        "frequencies of std 0.02": partial(m.fourier, 0.02),
        "frequencies of std 100": partial(m.fourier, 100),
    },
    Case("DeepSets", m.deep_sets, t.ROWS): {
        "sum for mean": partial(m.deep_sets, torch.sum),
        "biases of 1": _filled(m.deep_sets, constant(1), "bias"),
        "byte pixels": _like_bytes(8, 8),
    },
    Case("maxout", m.maxout): {
        "He by fan-out": _redrawn(m.maxout, he_by_fan_out),
        "uniform within 0.005": _redrawn(
            m.maxout, partial(nn.init.uniform_, a=-0.005, b=0.005)
        ),
    },
    Case("state space", m.state_space): {
        "zero log steps": _filled(m.state_space, zero, "log_step"),
        "randn decays": _filled(m.state_space, randn, "decay"),
    },
    Case("adapters", partial(m.adapters, lecun, zero)): {
        "both zero": partial(m.adapters, zero, zero),
        "both std 0.01": partial(m.adapters, normal(0.01), normal(0.01)),
        "randn down": partial(m.adapters, randn, zero),
    },
}
CASES: list[Case] = [
    case for sound, others in FAMILIES.items() for case in _family(sound, others)
]
