"""The cost of ``diagnose`` as a multiple of one plain forward and backward pass."""

import os
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from statistics import median

import torch
import transformers
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

from benchmarks.timing import seconds
from benchmarks.zoo import architectures as zoo
from benchmarks.zoo.cases import CASES
from benchmarks.zoo.wired import modulated
from initlab import diagnose
from initlab.guards import tensors_in

SECONDS_PER_MODEL = 2.0


def resnet50(zeros: bool = False) -> nn.Module:
    config = transformers.ResNetConfig()
    config.num_labels = 1000
    model = transformers.ResNetForImageClassification(config)
    if zeros:
        names = ["layer.2.normalization.weight", "classifier.1.weight"]
        zoo.refill(model, dict.fromkeys(names, zoo.constant(0)))
    return model


def gpt2_small() -> nn.Module:
    return transformers.GPT2LMHeadModel(transformers.GPT2Config())


def twice_zero() -> nn.Module:
    zeros = dict.fromkeys(["branch.2.weight", "head.weight"], zoo.constant(0))
    return zoo.refill(zoo.residual(12), zeros)


def models() -> list[tuple[str, Callable[[], nn.Module], Tensor]]:
    rows, images = torch.randn(128, 64), torch.randn(4, 3, 128, 128)
    deep = partial(zoo.plain, width=128)
    return [
        ("MLP, 3 layers", partial(deep, 3), rows),
        ("MLP, 50 layers", partial(deep, 50), rows),
        ("MLP, 500 layers", partial(deep, 500), rows),
        ("MLP, 500 layers, small batch", partial(deep, 500), rows[:32]),
        ("CNN", partial(zoo.convolutional, 8, zoo.he, True), rows.view(-1, 1, 8, 8)),
        ("LSTM", partial(zoo.Recurrent, nn.LSTM), torch.randn(32, 100, 8)),
        ("Transformer", partial(zoo.Transformer, 6), torch.randint(64, (16, 32))),
        ("Zero branches and head", twice_zero, rows),
        ("Zero gates and head", partial(modulated, 12, 256), torch.randn(256, 4)),
        ("ResNet-50", resnet50, images),
        ("ResNet-50, zero gamma and head", partial(resnet50, zeros=True), images),
        ("GPT-2 small", gpt2_small, torch.randint(50257, (2, 64))),
    ]


def plain_pass(model: nn.Module, x: Tensor) -> None:
    tensors_in(model(x))[0].square().mean().backward()
    model.zero_grad()


def peak_bytes(run: Callable[[], object], model: nn.Module) -> int:
    """Return the most tensor memory in use during ``run``, the model's included."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as session:
        run()
    assert session.profiler is not None
    events = session.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.nbytes())
    held = sum(parameter.nbytes for parameter in model.parameters())
    return held + int(max(accumulate(change for _, change in changes)))


def tiny_models() -> str:
    """Summarize the zoo's main set, in which calls cost more than their arithmetic."""
    passes, ratios = [], {}
    for case in CASES:
        model, (x, _) = case.build(0).train(), case.task.draw()
        runs = partial(plain_pass, model, x), partial(diagnose, model, x)
        plain, ours = seconds(*runs, at_least=0.2)
        passes.append(plain)
        ratios[case.name] = ours / plain
    worst = max(ratios, key=ratios.__getitem__)
    return (
        f"On {len(ratios)} tiny models (median pass {1e3 * median(passes):.1f} ms) the "
        f"median ratio is {median(ratios.values()):.1f}. It is above 5 on "
        f"{sum(r > 5 for r in ratios.values())}, and {ratios[worst]:.1f} on '{worst}'."
    )


def main() -> None:
    torch.set_num_threads(1)  # So that processor time is the time that one waits.
    torch.manual_seed(0)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Silences the profiler.
    print("| Model | Batch | Pass (ms) | diagnose (ms) | Time ratio | Memory ratio |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    spent = {}
    for name, build, x in models():
        model = build().train()
        runs = partial(plain_pass, model, x), partial(diagnose, model, x)
        base, ours = (peak_bytes(run, model) for run in runs)  # Also warms up.
        plain, spent[name] = seconds(*runs, at_least=SECONDS_PER_MODEL)
        ratio = spent[name] / plain
        print(
            f"| {name} | {' x '.join(map(str, x.shape))} | {1e3 * plain:.1f} | "
            f"{1e3 * spent[name]:.1f} | {ratio:.1f} | {ours / base:.2f} |",
            flush=True,
        )
    growth = spent["MLP, 500 layers"] / spent["MLP, 50 layers"]
    print(f"\nTen times the depth takes {growth:.1f} times as long.")
    print(tiny_models())


if __name__ == "__main__":
    main()
