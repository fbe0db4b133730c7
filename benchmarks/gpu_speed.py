"""Time ``diagnose`` and ``calibrate_`` on a CUDA device, by the clock."""

import copy
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn

from benchmarks.calibrate_speed import forward
from benchmarks.diagnose_speed import gpt2_small, models, plain_pass, resnet50
from initlab import calibrate_, diagnose
from initlab.notebook import table

ROUNDS = 7


def cases() -> Iterator[tuple[str, Callable[[], nn.Module], Tensor]]:
    """Yield the CPU benchmark's models, then the largest at batches that fill a GPU."""
    yield from models()
    yield "ResNet-50", resnet50, torch.randn(64, 3, 224, 224)
    yield "GPT-2 small", gpt2_small, torch.randint(50257, (8, 1024))


def cost(
    method: Callable[[nn.Module, Tensor], object], model: nn.Module, x: Tensor
) -> tuple[float, int]:
    """Return the seconds and the peak memory of one call on a fresh copy."""
    before = torch.cuda.memory_allocated()
    model = copy.deepcopy(model).cuda()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.synchronize()
    start = time.perf_counter()
    method(model, x)
    torch.cuda.synchronize()
    return time.perf_counter() - start, torch.cuda.max_memory_allocated() - before


def main() -> None:
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    rows = []
    for name, build, x in cases():
        measure = partial(cost, model=build().cuda().train(), x=x.cuda())
        methods = plain_pass, diagnose, forward, calibrate_
        rounds = [[measure(method) for method in methods] for _ in range(ROUNDS)]
        by_method = zip(*rounds, strict=True)
        plain, judged, ahead, scaled = (median(s for s, _ in r) for r in by_method)
        (_, base), (_, peak), *_ = rounds[-1]
        ratios = judged / plain, peak / base, scaled / ahead
        cells = [f"{number:.1f}" for number in (1e3 * plain, *ratios)]
        rows.append([name, " x ".join(map(str, x.shape)), *cells])
    header = ["Model", "Batch", "Pass (ms)", "`diagnose`: time", "Memory"]
    print(table([*header, "`calibrate_`, in forward passes"], rows))


if __name__ == "__main__":
    main()
