"""Label a start by training it beside a sound start of the same model."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch
from torch import nn

from benchmarks.zoo.tasks import DIGITS, Task

Label = Literal["broken", "slow", "healthy"]
# The likeliest first, since a later rate is tried only for as long as it could win.
RATES = (0.03, 0.01, 0.1, 0.003, 0.3, 0.001, 0.0001)
GOAL = 0.25  # A share of the loss at chance.
HEALTHY_WITHIN, BROKEN_BEYOND = 3, 10  # Multiples of the par.
LEAST_PAR, MOST_PAR = 30, 100


@dataclass(frozen=True)
class Case:
    """A way to build a model, its task, and a sound start to compare it with."""

    name: str
    make: Callable[[], nn.Module]
    task: Task = DIGITS
    sound: "Case | None" = None

    def build(self, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        return self.make()


def outcome(case: Case, seed: int) -> tuple[Label, int | None]:
    """Return a run's label, and its steps at the best rate if it is not broken."""
    par = MOST_PAR
    if case.sound is not None:
        par = max(LEAST_PAR, fewest_steps(case.sound, seed, MOST_PAR) or MOST_PAR)
    steps = fewest_steps(case, seed, BROKEN_BEYOND * par)
    if steps is None:
        return "broken", None
    return "healthy" if steps <= HEALTHY_WITHIN * par else "slow", steps


@cache
def fewest_steps(case: Case, seed: int, limit: int) -> int | None:
    """Return the steps to the goal at the best rate, or None if above the limit."""
    best = None
    for rate in RATES:
        best = _steps(case.build(seed), case.task, rate, best or limit) or best
    return best


def _steps(model: nn.Module, task: Task, rate: float, limit: int) -> int | None:
    trainable = [p for p in model.train().parameters() if p.requires_grad]
    optimizer = torch.optim.SGD(trainable, rate, momentum=0.9, foreach=True)
    recent: deque[float] = deque(maxlen=10)
    for step in range(1, limit + 1):
        x, y = task.draw()
        value = task.loss(model(x), y)
        recent.append(value.item())
        if not math.isfinite(recent[-1]):
            break
        if step >= 10 and sum(recent) / 10 < GOAL * task.chance:
            return step
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
    return None
