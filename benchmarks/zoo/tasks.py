"""Small tasks that a sound network learns in a few dozen steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss

from initlab import data

BATCH = 32
VOCABULARY = 64


@dataclass(frozen=True)
class Task:
    """A source of batches, a loss, and the loss of the best constant guess."""

    draw: Callable[[], tuple[Tensor, Tensor]]
    loss: Callable[[Any, Tensor], Tensor]
    chance: float

    def loss_against(self, targets: Tensor, output: Any) -> Tensor:
        return self.loss(output, targets)


def _classify(output: Any, labels: Tensor) -> Tensor:
    logits = getattr(output, "logits", output)
    return cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


_digits = cache(data.digits)


def digits(transform: Callable[[Tensor], Tensor] = lambda x: x) -> Task:
    """Name the digit, after passing its 64 standardized pixels through a function."""

    def draw() -> tuple[Tensor, Tensor]:
        split = _digits()
        rows = torch.randint(len(split.train_x), (BATCH,))
        return transform(split.train_x[rows]), split.train_y[rows]

    return Task(draw, _classify, math.log(10))


def _product() -> tuple[Tensor, Tensor]:
    x = torch.randn(BATCH, 4)
    return x, x[:, :1] * x[:, 1:2]


def _wave() -> tuple[Tensor, Tensor]:
    x = 2 * torch.rand(BATCH, 1) - 1
    return x, math.sqrt(2) * torch.sin(4 * math.pi * x)


def _noisy_digit() -> tuple[Tensor, Tensor]:
    image = IMAGES.draw()[0]
    return image + 0.2 * torch.randn_like(image), image


def _successor() -> tuple[Tensor, Tensor]:
    tokens = torch.randint(VOCABULARY, (BATCH // 4, 8))
    return tokens, (5 * tokens + 1) % VOCABULARY


def recall(step: int, length: int = 100) -> Task:
    """Report the sign of one of the numbers in a sequence."""

    def draw() -> tuple[Tensor, Tensor]:
        x = torch.randn(BATCH, length, 1).sign()
        return x, (x[:, step, 0] > 0).long()

    return Task(draw, _classify, math.log(2))


DIGITS = digits()
IMAGES = digits(lambda x: x.view(-1, 1, 8, 8))
ROWS = digits(lambda x: x.view(-1, 8, 8))
PRODUCT = Task(_product, mse_loss, 1.0)  # No linear model beats chance here.
WAVE = Task(_wave, mse_loss, 1.0)
DENOISE = Task(_noisy_digit, mse_loss, 1.0)
TOKENS = Task(_successor, _classify, math.log(VOCABULARY))
