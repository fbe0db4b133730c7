"""Measure an output's variance, and solve for the factor that makes it one."""

import math
from functools import cache

import torch
from torch import Tensor

from initlab.tracing.sizes import norm, real, size_of

_SMALL = 2**20  # Up to this many entries, a plain dot product keeps four digits.


def variance(tensor: Tensor) -> float:
    """Return ``tensor.var()`` at any scale, and zero for fewer than two entries."""
    if (count := tensor.numel()) < 2:
        return 0.0
    _, spread = _moments(real(_unnested(tensor)).flatten())
    return spread * spread / (count - 1)  # ** would raise on overflow.


@cache
def tolerance(dtype: torch.dtype) -> float:
    """How far from one a variance may be: rounding the weights moves it by an eps."""
    return max(1e-3, 2 * torch.finfo(dtype).eps)


def mean_square(tensor: Tensor) -> float:
    """Return the mean of the entries' squares."""
    size = norm(tensor)
    return size * size / tensor.numel()


def factor_for(excess: float, dtype: torch.dtype) -> float | None:
    """Return the factor that divides a variance by ``excess``; one if that is near."""
    if not 0 < excess < math.inf:
        return None
    return 1.0 if abs(excess - 1) <= tolerance(dtype) else excess**-0.5


def unit_factor(share: Tensor, rest: Tensor | None) -> float:
    """Return the positive ``s`` for which ``s * share + rest`` has unit variance.

    It is infinite if ``share`` is constant, zero if ``rest`` leaves no room for it,
    and NaN if either is not finite. ``rest`` must broadcast to ``share``.
    """
    share = _unnested(share)
    count = share.numel()
    total, spread = _moments(share.flatten())
    if not math.isfinite(spread):
        return math.nan
    if spread == 0:
        return math.inf
    std = spread / math.sqrt(count - 1)
    if rest is None:
        return 1 / std
    by_column = share.shape[1:] == rest.shape  # The usual case, and twice as quick.
    sums = share.sum(0) if by_column else share.sum_to_size(rest.shape)
    if rest.dim() != 1 or rest.dtype != sums.dtype:
        sums, rest = sums.flatten(), rest.flatten().to(sums.dtype)
    entries = rest.numel()
    rest_total, rest_spread = _moments(rest)
    room = 1 - rest_spread * rest_spread / entries * count / (count - 1)
    if not room > 0:
        return math.nan if math.isnan(room) else 0.0
    if abs(rest_total) > 100 * entries:  # So large a mean would drown the overlap.
        rest = rest - rest_total / entries
        rest_total = rest.sum().item()
    # With t = s * std, the condition reads t**2 + 2 * overlap * t = room.
    overlap = (sums.dot(rest).item() - total * rest_total / entries) / std / (count - 1)
    return (math.sqrt(overlap**2 + room) - overlap) / std


def same_for_all_examples(tensor: Tensor) -> bool:
    """Say whether there are several examples, all equal to within rounding."""
    size = size_of(_unnested(tensor))
    return size.variation is not None and size.variation <= 1e-6 * size.rms


def _unnested(tensor: Tensor) -> Tensor:
    return tensor.values() if tensor.is_nested else tensor


def _moments(flat: Tensor) -> tuple[float, float]:
    """Return the sum of a vector, and the length of ``flat - flat.mean()``."""
    count, total = flat.numel(), flat.sum().item()
    if count <= _SMALL:
        squares, shared = flat.dot(flat).item(), total * total / (count or 1)
        if 1e-24 < squares < 1e36 and shared < squares / 2:
            return total, math.sqrt(squares - shared)
    centred = flat - total / (count or 1)
    # The sum keeps its digits over millions of entries; norm keeps its range.
    length = math.sqrt(centred.square().sum().item())
    return total, length if 1e-12 < length < 1e18 else norm(centred)
