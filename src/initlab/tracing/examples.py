"""Measure each signal along the axis that counts its examples."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from initlab.tracing.calls import Call
from initlab.tracing.sizes import Size, size_of


class Examples:
    """Examples lie along the first axis, unless a layer takes time there.

    Recurrent layers and attention do by default. The lengths of the first two axes of
    their input then identify the other signals that are laid out like it. A signal with
    as many rows as a sequence has positions in all is taken to be that, flattened.
    After ``w @ x`` they are the columns of whatever is laid out like that result.

    Attributes:
        time_first: Those pairs of lengths.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.time_first: set[torch.Size] = set()
        self._expected = any(vars(m).get("batch_first") is False for m in modules)
        self._columns: tuple[torch.Size, tuple[int, ...]] | None = None
        self._unflattened: dict[int, torch.Size] = {}
        # Signals met before their layer are measured both ways. Keys are ids of sizes.
        self._undecided: dict[int, tuple[Size, torch.Size, Size]] = {}

    def note_time_first(self, sequence: Tensor) -> None:
        """Learn from the input of a function that takes time first."""
        # With batch_first, attention turns its input round, which only shows in the
        # shape if the two lengths differ.
        if sequence.dim() == 3 and (
            self._expected or len(sequence) != sequence.size(1)
        ):
            self.time_first.add(sequence.shape[:2])

    def note_product(
        self, call: Call, signal: Tensor, result: Tensor, first: bool
    ) -> None:
        """Learn from a layer whether the examples are columns, and measure it so."""
        was, self._columns = self._columns, None
        leads = (
            call.unit_axis == -2 and call.operation != "conv1d" and signal.dim() == 2
        )
        # Otherwise it mixes the rows of an earlier layer, as a graph's adjacency does.
        if leads and (was or signal.stride(0) == 1 or first):
            call.source = self.size_of(signal.detach().T)
            self._columns = result.shape, result.stride()
        if was or self._columns:
            call.size = self.size_of(result)

    def as_rows(self, tensor: Tensor) -> Tensor:
        """Turn a signal round if its examples are its columns."""
        if self._columns and self._columns == (tensor.shape, tensor.stride()):
            return tensor.detach().T
        return tensor

    def size_of(self, tensor: Tensor) -> Size:
        """Measure a signal."""
        tensor = self.as_rows(tensor)
        axes = self._unflattened.get(tensor.shape[0]) if tensor.dim() > 1 else None
        if axes and (tensor.dim() == 2 or min(axes) > 1):
            tensor = tensor.detach().unflatten(0, axes).flatten(2)
        if tensor.dim() != 3:
            return size_of(tensor)
        axes = tensor.shape[:2]
        self._unflattened[axes.numel()] = axes
        if axes in self.time_first:
            return _time_first_size(tensor)
        size = size_of(tensor)
        if self._expected:
            self._undecided[id(size)] = size, axes, _time_first_size(tensor)
        return size

    def settle(self, calls: Iterable[Call]) -> None:
        """Correct the sizes that were taken before their layout was known."""
        undecided = self._undecided.values()
        right = {id(a): b for a, axes, b in undecided if axes in self.time_first}
        for call in calls if right else ():
            call.size = right.get(id(call.size), call.size)
            call.source = right.get(id(call.source), call.source)


def _time_first_size(tensor: Tensor) -> Size:
    return size_of(tensor.detach().transpose(0, 1))
