"""Reduce a tensor to a few numbers, in any precision and at any scale."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from initlab.guards import opaque

MASKED = -1e4  # Logits at or below this were filled in by a mask.
_FULL = (torch.float32, torch.float64)
_LONG = 2**20  # One running sum over more entries than this loses digits.


class Size(NamedTuple):
    """A signal's root mean square, whole and after removing its mean over examples.

    ``variation`` is None when there is a single example, or a single axis.
    """

    rms: float
    variation: float | None


def measurable(tensor: Tensor) -> bool:
    """Say whether a tensor is a dense array of real or complex numbers."""
    inexact = tensor.is_floating_point() or tensor.is_complex()
    dense = tensor.layout == torch.strided and not tensor.is_nested
    return inexact and dense and tensor.numel() > 0 and not opaque(tensor)


def real(tensor: Tensor) -> Tensor:
    """Return the values detached, real, and in at least single precision."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.dtype in _FULL:
        return tensor
    return tensor.real + tensor.imag if tensor.is_complex() else tensor.float()


def norm(tensor: Tensor) -> float:
    """Return the Euclidean norm, which is finite exactly when every entry is."""
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    return _norm(real(tensor.abs() if tensor.is_complex() else tensor))


def _norm(values: Tensor) -> float:
    count = values.numel()
    if count > _LONG and values.dim() > 1:
        plain = _norm(torch.linalg.vector_norm(values, dim=-1))
    elif values.is_contiguous():  # Quicker than vector_norm.
        flat = values.flatten()
        plain = math.sqrt(flat.dot(flat).item())
    else:
        plain = torch.linalg.vector_norm(values).item()
    if 1e-12 < plain < 1e18 or not values.count_nonzero():
        return plain
    # The squares may have underflowed or overflowed although the entries did not.
    low, high = values.aminmax()
    largest = max(-low.item(), high.item())
    if not math.isfinite(largest):
        return abs(largest)
    return largest * float(torch.linalg.vector_norm(values / largest))


def typical_variation(tensor: Tensor, feature_axis: int, whole: float) -> float | None:
    """Return the median deviation of the features that take more than two values.

    It is None if most features vary about as much as the ``whole`` signal does.
    """
    by_feature = real(tensor).movedim(feature_axis, 0).flatten(1)
    centred = by_feature - by_feature.mean(1, keepdim=True)  # Quicker than var.
    if centred.square_().mean(1).median().item() > whole * whole / 4:
        return None
    low, high = by_feature.aminmax(dim=1, keepdim=True)
    varying = by_feature[((low < by_feature) & (by_feature < high)).any(1)]
    # A sinusoidal code is uneven by design, and shows in its slow cosines.
    cosines = ((0.99 < low) & (high <= 1)).sum().item()
    return varying.std(1).median().item() if len(varying) > 8 * cosines else None


def size_of(tensor: Tensor) -> Size:
    """Measure a signal whose first axis longer than one counts the examples."""
    values = real(tensor)
    while values.dim() > 2 and values.shape[0] == 1:
        values = values[0]
    root = math.sqrt(values.numel())
    whole = _norm(values)
    examples = values.shape[0] if values.dim() > 1 else 1
    if examples == 1:
        return Size(whole / root, None)
    if whole == 0 or not math.isfinite(whole):
        return Size(whole, whole)
    shared = (_norm(values.sum(0)) / whole) ** 2 / examples
    if shared < 0.99:
        return Size(whole / root, whole * math.sqrt(1 - shared) / root)
    # The subtraction above would cancel. This one is exact for equal examples.
    offsets = values - values[0]
    return Size(whole / root, _norm(offsets.sub_(offsets.mean(0))) / root)
