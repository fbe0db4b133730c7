"""Each architecture spoiled in each way, and depths on both sides of every limit."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from benchmarks.zoo import architectures as a
from benchmarks.zoo import recurrent, unusual
from benchmarks.zoo import tasks as t
from benchmarks.zoo import wired as w
from benchmarks.zoo.architectures import Init, constant, he, normal, plain
from benchmarks.zoo.labels import Case
from initlab.models import mlp


def times(factor: float) -> Init:
    return lambda weight: weight.data.mul_(factor)


WEIGHTS = {
    **{f"weights x {factor}": times(factor) for factor in (0.01, 0.1, 0.3, 3, 10)},
    "std 1": normal(1),
    "constant": constant(0.05),
}
INPUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "inputs x 100": lambda x: 100 * x,
    "inputs / 100": lambda x: x / 100,
    "inputs + 30": lambda x: x + 30,
}


def spoiled(sound: Case) -> Iterator[Case]:
    """Yield a sound start, then the same model with each fault that applies to it."""

    def redrawn(init: Init) -> nn.Module:
        return w.matrices(sound.make(), init)

    def draw(change: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        x, y = sound.task.draw()
        return change(x), y

    yield sound
    for name, init in WEIGHTS.items():
        yield Case(f"{sound.name}, {name}", partial(redrawn, init), sound.task, sound)
    for name, change in INPUTS.items() if sound.task is not t.TOKENS else ():
        task = replace(sound.task, draw=partial(draw, change))
        yield Case(f"{sound.name}, {name}", sound.make, task, sound)


xavier, orthogonal = nn.init.xavier_normal_, nn.init.orthogonal_
layer_normed = a.then(partial(nn.LayerNorm, 64), nn.ReLU)
ARCHITECTURES = [
    Case("ReLU 3", partial(plain, 3)),
    Case("ReLU 8", partial(plain, 8)),
    Case("tanh 6", partial(plain, 6, xavier, nn.Tanh)),
    Case("BatchNorm 5", partial(a.batch_normed, 5)),
    Case("LayerNorm 5", partial(plain, 5, he, layer_normed)),
    Case("He regression", partial(mlp, [4, 32, 32, 1], init=he), t.PRODUCT),
    Case("residual", partial(a.residual, 3, tail=partial(nn.BatchNorm1d, 32))),
    Case("CNN", partial(a.convolutional, 3, he), t.IMAGES),
    Case("U-Net", a.UNet, t.DENOISE),
    Case("autoencoder", w.autoencoder, t.DENOISE),
    Case("separable", partial(w.separable, 2, partial(nn.GroupNorm, 4, 32)), t.ROWS),
    Case("dense", w.dense),
    Case("GLU", partial(w.gated, 2)),
    Case("MLP-Mixer", w.mixer, t.ROWS),
    Case("LSTM", partial(a.Recurrent, nn.LSTM), t.ROWS),
    Case("stacked GRU", partial(w.tagger, partial(nn.GRU, dropout=0.1), {}), t.TOKENS),
    Case("factorization", partial(w.factorized, normal(0.2)), t.TOKENS),
    Case("pre-norm", partial(a.Transformer, 2), t.TOKENS),
    Case("post-norm", partial(a.Transformer, 2, pre_norm=False), t.TOKENS),
    Case("GPT-2", a.gpt2, t.TOKENS),
    Case("GPT-NeoX", partial(w.language_model, "gpt_neox"), t.TOKENS),
]


def deepened(
    name: str,
    make: Callable[[int], nn.Module],
    sound: Callable[[int], nn.Module] | None,
    *depths: int,
    task: t.Task = t.DIGITS,
) -> Iterator[Case]:
    """Yield one start at each depth, beside a sound one if there is any."""
    for depth in depths:
        twin = sound and Case(f"sound {name} {depth}", partial(sound, depth), task)
        yield Case(f"{name}, depth {depth}", partial(make, depth), task, twin)


def _mlp(
    init: Init | None, activation: Callable[[], nn.Module] = nn.ReLU
) -> Callable[[int], nn.Module]:
    return partial(plain, init=init, activation=activation)


def _zero_branches(blocks: int) -> nn.Module:
    return a.refill(a.residual(blocks), {"branch.2.weight": constant(0)})


tanh = _mlp(orthogonal, nn.Tanh)
DEPTHS = [
    *deepened("default", _mlp(None), plain, 5, 6, 7, 8, 10),
    *deepened("Xavier", _mlp(xavier), plain, 10, 14, 18, 22),
    *deepened("He", plain, None, 12, 30, 50),
    *deepened("GELU", _mlp(he, nn.GELU), None, 12, 30),
    *deepened("sigmoid", _mlp(xavier, nn.Sigmoid), None, 4, 5, 7),
    *deepened("softplus", _mlp(a.lecun, nn.Softplus), None, 6, 12),
    *deepened("default tanh", _mlp(None, nn.Tanh), tanh, 6, 10, 14),
    *deepened("std 1 tanh", _mlp(normal(1), nn.Tanh), tanh, 3, 4, 6),
    *deepened("BatchNorm", a.batch_normed, None, 12, 16, 24),
    *deepened("default LayerNorm", _mlp(None, layer_normed), None, 12, 18, 24, 36),
    *deepened("unscaled residual", a.residual, _zero_branches, 4, 8, 12, 16),
    *deepened("GLU", w.gated, None, 4, 6, 8),
    *deepened(
        "copied post-norm",
        partial(a.Transformer, pre_norm=False),
        None,
        8,
        16,
        task=t.TOKENS,
    ),
]
SPOILED = [case for sound in ARCHITECTURES for case in spoiled(sound)]
CASES = [*SPOILED, *DEPTHS, *recurrent.CASES, *unusual.CASES]
