"""Sound starts in which one tensor, picked at random, has been given wrong values."""

import random
from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor, nn

from benchmarks.zoo import cases, held_out
from benchmarks.zoo.labels import Case

Spoil = Callable[[Tensor], object]
PER_MODEL = 16
OF_A_BIAS: dict[str, Spoil] = {
    "+ 7": lambda values: values.add_(7),
    "- 7": lambda values: values.sub_(7),
}
OF_A_GAIN: dict[str, Spoil] = {
    "x 50": lambda values: values.mul_(50),
    "/ 500": lambda values: values.div_(500),
    "zero": Tensor.zero_,
}
OF_A_MATRIX: dict[str, Spoil] = {
    **OF_A_GAIN,
    "all 0.8": lambda values: values.fill_(0.8),
    "std 2": lambda values: values.normal_(0, 2),
    "uniform on (0, 1.5)": lambda values: values.uniform_(0, 1.5),
}
FROM_THE_MAIN_SET = {
    *("He, 3 layers", "default, 4 layers", "Xavier, 8 layers", "BatchNorm, 8 layers"),
    *("LayerNorm, default, 8 layers", "LSTM, 8 steps", "GRU, 8 steps", "zero gamma"),
    *("post-norm, 4 layers", "mixture of experts", "U-Net"),
}


def _spoiled(sound: Case, name: str, spoil: Spoil) -> nn.Module:
    model = sound.make()
    spoil(model.get_parameter(name).data)
    return model


def _twins(sound: Case) -> Iterator[Case]:
    for name, values in sound.make().named_parameters():
        spoils = OF_A_MATRIX
        if values.dim() < 2:
            spoils = OF_A_BIAS if "bias" in name else OF_A_GAIN
        for change, spoil in spoils.items():
            if values.requires_grad and (values.any() or change not in OF_A_GAIN):
                make = partial(_spoiled, sound, name, spoil)
                yield Case(f"{sound.name}, {name} {change}", make, sound.task, sound)


def _sample(sound: Case) -> list[Case]:
    twins = list(_twins(sound))
    return random.Random(0).sample(twins, min(PER_MODEL, len(twins)))


SOUND = [*held_out.FAMILIES, *(c for c in cases.HEALTHY if c.name in FROM_THE_MAIN_SET)]
CASES = [twin for sound in SOUND for twin in _sample(sound)]
