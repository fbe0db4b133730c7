"""Starts that people use, and the ways in which they are known to go wrong."""

from functools import partial

import torch
from torch import nn

from benchmarks.zoo import architectures as a
from benchmarks.zoo import tasks as t
from benchmarks.zoo import wired as w
from benchmarks.zoo.architectures import constant, he, lecun, normal, plain, refill
from benchmarks.zoo.labels import Case
from initlab.models import mlp

zero, xavier = constant(0), nn.init.xavier_normal_
norm = partial(nn.BatchNorm1d, 32)
dropped = a.then(nn.ReLU, partial(nn.Dropout, 0.2))
layer_normed = a.then(partial(nn.LayerNorm, 64), nn.ReLU)
curved = partial(a.residual, 2, (4, 1))


def _prior(bias: torch.Tensor) -> None:
    with torch.no_grad():
        bias.copy_(torch.linspace(-4, 0, 10))


def _one_nan(weight: torch.Tensor) -> None:
    weight.data[0, 0] = torch.nan


tied = partial(a.Transformer, 1, tied=True, width=128)
TIED = Case(
    "head tied to N(0, 1 / width)",
    lambda: refill(tied(), {"embed.weight": normal(128**-0.5)}),
    t.TOKENS,
)
HIGHWAY = Case("highway, gates shut", lambda: w.highway(-3))

HEALTHY = [
    Case("He, 3 layers", lambda: plain(3)),
    Case("He, 20 layers", lambda: plain(20)),
    Case("He, bfloat16", lambda: plain(4).bfloat16(), t.digits(torch.Tensor.bfloat16)),
    Case("He, dropout", lambda: plain(5, he, dropped)),
    Case("He, weight norm", lambda: a.weight_normed(6)),
    Case("default, 4 layers", lambda: plain(4, None)),
    Case("Xavier, 8 layers", lambda: plain(8, xavier)),
    Case("Xavier tanh, 20 layers", lambda: plain(20, xavier, nn.Tanh)),
    Case("orthogonal tanh, 50 layers", lambda: plain(50, nn.init.orthogonal_, nn.Tanh)),
    Case("LeCun SELU, 16 layers", lambda: plain(16, lecun, nn.SELU)),
    Case("sigmoid, 3 layers", lambda: plain(3, xavier, nn.Sigmoid)),
    Case("std 1 tanh, 2 layers", lambda: plain(2, normal(1), nn.Tanh)),
    Case("identity weights", lambda: refill(plain(8, nn.init.eye_), {"14.weight": he})),
    Case("zero head", lambda: refill(plain(4), {"6.weight": zero})),
    Case("prior in the head's bias", lambda: refill(plain(3), {"4.bias": _prior})),
    Case(
        "zero first layer, tanh",
        lambda: refill(plain(2, xavier, nn.Tanh), {"0.weight": zero}),
    ),
    Case("one constant layer", lambda: refill(plain(2), {"0.weight": constant(0.01)})),
    Case("inputs times 4", lambda: plain(3), t.digits(lambda x: 4 * x)),
    Case("inputs over 10", lambda: plain(3), t.digits(lambda x: x / 10)),
    Case("BatchNorm, 8 layers", lambda: a.batch_normed(8)),
    Case(
        "BatchNorm, inputs times 255",
        lambda: a.batch_normed(3),
        t.digits(lambda x: 255 * x),
    ),
    Case(
        "BatchNorm CNN in eval mode",
        lambda: a.convolutional(10, None, norm=True).eval(),
        t.IMAGES,
    ),
    Case("LayerNorm, default, 8 layers", lambda: plain(8, None, layer_normed)),
    Case("residual, BatchNorm", lambda: a.residual(12, tail=norm)),
    Case("zero last layers", lambda: refill(a.residual(12), {"branch.2.weight": zero})),
    Case(
        "zero gamma",
        lambda: refill(curved(tail=norm), {"branch.3.weight": zero}),
        t.PRODUCT,
    ),
    Case(
        "zero gamma and zero head",
        lambda: refill(
            a.residual(6, tail=norm), {"branch.3.weight": zero, "head.weight": zero}
        ),
    ),
    Case("LayerScale 1e-6", lambda: curved(scale=1e-6), t.PRODUCT),
    Case("LoRA, B zero", lambda: a.adapted(lecun, zero)),
    Case("LoRA, A zero", lambda: a.adapted(zero, lecun)),
    Case("raw matrices, He", lambda: a.RawMatrices(8, 2.0)),
    Case("one layer used 6 times", lambda: a.reused(6, he)),
    Case("He CNN, 8 layers", lambda: a.convolutional(8, he), t.IMAGES),
    Case("U-Net", a.UNet, t.DENOISE),
    Case("LSTM, 8 steps", lambda: a.Recurrent(nn.LSTM), t.ROWS),
    Case("GRU, 8 steps", lambda: a.Recurrent(nn.GRU), t.ROWS),
    Case("LSTM, recall step 100", lambda: a.Recurrent(nn.LSTM, 1), t.recall(-1)),
    Case("pre-norm, 12 copied layers", lambda: a.Transformer(12), t.TOKENS),
    Case("post-norm, 4 layers", lambda: a.Transformer(4, pre_norm=False), t.TOKENS),
    Case("GPT-2", a.gpt2, t.TOKENS),
    Case("BERT", a.bert, t.TOKENS),
    Case("mixture of experts", a.Experts),
    Case("SIREN", a.siren, t.WAVE),
    Case("regression", lambda: mlp([4, 32, 32, 1]), t.PRODUCT),
    TIED,
    HIGHWAY,
    Case("zero gates and zero head", w.modulated, t.PRODUCT),
]

BROKEN = [
    Case("all zero, ReLU", lambda: plain(3, zero)),
    Case("all zero, sigmoid", lambda: plain(3, zero, nn.Sigmoid)),
    Case("all constant", lambda: plain(3, constant(0.02))),
    Case("zero first layer, ReLU", lambda: refill(plain(3), {"0.weight": zero})),
    Case("biases of -10", lambda: refill(plain(4), {"2.bias": constant(-10)})),
    Case("LoRA, both zero", lambda: a.adapted(zero, zero)),
    Case(
        "zero gamma, then ReLU",
        lambda: refill(curved(tail=a.then(norm, nn.ReLU)), {"3.0.weight": zero}),
        t.PRODUCT,
    ),
    Case(
        "both layers of a branch zero",
        lambda: refill(curved(), {"branch.0.weight": zero, "branch.2.weight": zero}),
        t.PRODUCT,
    ),
    Case("one NaN weight", lambda: refill(plain(3), {"2.weight": _one_nan})),
    Case(
        "std 1, float16",
        lambda: plain(8, normal(1)).half(),
        t.digits(torch.Tensor.half),
    ),
    Case("default, 12 layers", lambda: plain(12, None)),
    Case("default, 50 layers", lambda: plain(50, None)),
    Case("default, dropout, 12 layers", lambda: plain(12, None, dropped)),
    Case("default CNN, 12 layers", lambda: a.convolutional(12, None), t.IMAGES),
    Case("Xavier, 30 layers", lambda: plain(30, xavier)),
    Case("std 0.01 tanh, 10 layers", lambda: plain(10, normal(0.01), nn.Tanh)),
    Case("sigmoid, 10 layers", lambda: plain(10, xavier, nn.Sigmoid)),
    Case("raw matrices, too small", lambda: a.RawMatrices(12, 0.3)),
    Case("raw matrices, too large", lambda: a.RawMatrices(12, 8.0)),
    Case("std 1, 6 layers", lambda: plain(6, normal(1))),
    Case("std 1 tanh, 10 layers", lambda: plain(10, normal(1), nn.Tanh)),
    Case("std 10 sigmoid, 5 layers", lambda: plain(5, normal(10), nn.Sigmoid)),
    Case(
        "std 1 under a zero head",
        lambda: refill(plain(8, normal(1)), {"14.weight": zero}),
    ),
    Case("BatchNorm, 32 layers", lambda: a.batch_normed(32)),
    Case("residual, unscaled, 24 blocks", lambda: a.residual(24)),
    Case(
        "regression head of std 100",
        lambda: refill(mlp([4, 32, 32, 1], init=he), {"4.weight": normal(100)}),
        t.PRODUCT,
    ),
    Case("inputs times 100,000", lambda: plain(4), t.digits(lambda x: 1e5 * x)),
    Case("inputs over 10,000", lambda: plain(4), t.digits(lambda x: x / 10_000)),
    Case("inputs plus 300", lambda: plain(4), t.digits(lambda x: x + 300)),
    Case(
        "RNN, recurrence of std 1",
        lambda: refill(a.Recurrent(nn.RNN, 1), {"hh_l0": normal(1)}),
        t.digits(lambda x: x[..., None]),
    ),
    Case("LSTM, recall step 1", lambda: a.Recurrent(nn.LSTM, 1), t.recall(0)),
    Case("head tied to N(0, 1)", tied, t.TOKENS, TIED),
    Case("GPT-2, std 5", lambda: a.gpt2(5.0), t.TOKENS),
    Case("BERT, std 5", lambda: a.bert(5.0), t.TOKENS),
    Case("SIREN, 10 times too wide", lambda: a.siren(10), t.WAVE),
    Case("highway, gates open", lambda: w.highway(3), sound=HIGHWAY),
    Case("factorization, zero", lambda: w.factorized(zero), t.TOKENS),
    Case("uniform on (0, 1)", lambda: plain(4, nn.init.uniform_)),
]
CASES = HEALTHY + BROKEN
