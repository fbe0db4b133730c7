"""Time calibrate_ beside PyPI's lsuv and beside one plain forward pass.

Run ``make bench NAME=calibrate``. Times are CPU times on one thread.
"""

import copy
import importlib
import importlib.util
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from initlab.calibration import calibrate_
from initlab.models import mlp
from initlab.notebook import table

Method = Callable[[nn.Module, Tensor], object]
SHALLOW, DEEP = "MLP, 50 x 128", "MLP, 500 x 128"


class Case(NamedTuple):
    """A model and a batch. lsuv is quadratic in depth, so only small ones face it."""

    name: str
    model: nn.Module
    batch: Tensor
    rounds: int
    against_lsuv: bool = False


def cases() -> Iterator[Case]:
    """Build the models one at a time, each as its library initializes it."""
    yield Case("MLP, 3 x 128", mlp([128] * 4), torch.randn(256, 128), 7, True)
    yield Case(SHALLOW, mlp([128] * 51), torch.randn(256, 128), 5, True)
    for rows in (128, 64, 32):
        batch = torch.randn(rows, 128)
        yield Case(f"{SHALLOW}, batch {rows}", mlp([128] * 51), batch, 9, True)
    yield Case(DEEP, mlp([128] * 501), torch.randn(256, 128), 3)
    pairs = ([nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()] for _ in range(10))
    cnn = nn.Sequential(*(module for pair in pairs for module in pair))
    yield Case("CNN, 10 x 16", cnn, torch.randn(32, 16, 16, 16), 3, True)
    blocks = (nn.TransformerEncoderLayer(64, 4, 256, 0.0) for _ in range(4))
    encoder = nn.Sequential(*blocks)
    yield Case("Transformer, 4 x 64", encoder, torch.randn(32, 16, 64), 3, True)

    hf = importlib.import_module("transformers")
    resnet = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
    yield Case("ResNet-50", resnet, torch.randn(2, 3, 224, 224), 2)
    gpt2 = hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False))
    yield Case("GPT-2 small", gpt2, torch.randint(50257, (2, 64)), 1)


@torch.no_grad()
def forward(model: nn.Module, batch: Tensor) -> None:
    """Run the pass that the other times are compared with."""
    model(batch)


def fastest(methods: dict[str, Method], case: Case) -> dict[str, float]:
    """Return each method's best time, taking turns, each on a fresh copy."""
    times: dict[str, list[float]] = {name: [] for name in methods}
    for _ in range(case.rounds):
        for name, method in methods.items():
            model = copy.deepcopy(case.model)
            start = time.process_time()
            method(model, case.batch)
            times[name].append(time.process_time() - start)
    return {name: min(runs) for name, runs in times.items()}


def main() -> None:
    """Print the table, and the growth from 50 layers to 500."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    ours: dict[str, Method] = {"forward": forward, "calibrate_": calibrate_}
    rival: dict[str, Method] = {}
    if importlib.util.find_spec("lsuv"):
        lsuv = importlib.import_module("lsuv").lsuv_with_singlebatch
        rival["lsuv"] = partial(lsuv, do_orthonorm=False, verbose=False)
    else:
        print("lsuv is not installed, so its columns are empty.\n")

    rows: list[list[object]] = []
    seconds = {}
    for case in cases():
        best = fastest(ours | rival if case.against_lsuv else ours, case)
        own = seconds[case.name] = best["calibrate_"]
        row: list[object] = [case.name, " x ".join(map(str, case.batch.shape))]
        row += [f"{own * 1000:.1f}", f"{own / best['forward']:.1f}"]
        theirs = best.get("lsuv")
        row += [f"{theirs * 1000:.1f}", f"{theirs / own:.1f}"] if theirs else ["", ""]
        rows.append(row)
    header = ["Model", "Batch", "`calibrate_` (ms)", "In forward passes"]
    print(table([*header, "lsuv (ms)", "lsuv / `calibrate_`"], rows))
    growth = seconds[DEEP] / seconds[SHALLOW]
    print(f"\nTen times the depth takes {growth:.1f} times as long.")


if __name__ == "__main__":
    main()
