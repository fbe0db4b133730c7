"""Recurrent layers with saturated cells, many layers, or something to remember."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from benchmarks.zoo import tasks as t
from benchmarks.zoo.architectures import Init, Recurrent, constant, normal
from benchmarks.zoo.labels import Case
from benchmarks.zoo.wired import tagger

FILLS: dict[str, tuple[list[str], Init]] = {
    "uniform on (0, 1)": ([""], nn.init.uniform_),
    **{
        f"input std {s}": (["weight_ih_l0", "weight_ih_l1"], normal(s)) for s in (3, 10)
    },
    "recurrent std 3": (["weight_hh_l0", "weight_hh_l1"], normal(3)),
    **{
        f"biases of {value}": (
            [f"bias_{side}_l{layer}" for side in ("ih", "hh") for layer in (0, 1)],
            constant(value),
        )
        for value in (1, 3)
    },
}


def cases(kind: type[nn.Module]) -> Iterator[Case]:
    name = kind.__name__
    sound = Case(f"{name} tagger", partial(tagger, kind, {}), t.TOKENS)
    for fault, (endings, init) in FILLS.items():
        make = partial(tagger, kind, dict.fromkeys(endings, init))
        yield Case(f"{sound.name}, {fault}", make, t.TOKENS, sound)
    for layers in (3, 4, 6):
        stack = partial(Recurrent, partial(kind, num_layers=layers))
        yield Case(f"{name}, {layers} layers", stack, t.ROWS)
    for step in (18, 14, 11, 1):
        reader = partial(Recurrent, kind, 1)
        yield Case(f"{name}, recall step {step} of 20", reader, t.recall(step - 1, 20))


def _then_silence() -> tuple[Tensor, Tensor]:
    signs, labels = t.recall(0, 1).draw()
    return nn.functional.pad(signs, (0, 0, 0, 9)), labels


SILENCE = replace(t.recall(0), draw=_then_silence)
CASES = [
    *cases(nn.LSTM),
    *cases(nn.GRU),
    Case("RNN, recall across 9 silent steps", partial(Recurrent, nn.RNN, 1), SILENCE),
]
