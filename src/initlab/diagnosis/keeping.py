"""Decide whether a backward pass may free its graph, which saves memory."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch._C._autograd import _get_sequence_nr

from initlab.diagnosis.graph import nodes_behind


class GraphCarried(Exception):
    """The model has carried a state, with its freed graph, into a later pass."""


class Keeper:
    """Tells graphs apart by age, since autograd numbers its nodes as it makes them.

    Args:
        always: Whether to keep every graph.
    """

    def __init__(self, always: bool) -> None:
        self._always = always
        self._began = self._freed = _get_sequence_nr()

    def must_keep(self, ends: list[Tensor]) -> bool:
        """Say whether a graph joins one of the caller's, who may yet need it."""
        if self._always:
            return True
        nodes: Iterable[Any] = nodes_behind(end.grad_fn for end in ends)
        oldest = min((node._sequence_nr() for node in nodes), default=self._freed)
        if oldest < self._began:
            return True
        if oldest < self._freed:
            raise GraphCarried
        self._freed = _get_sequence_nr()
        return False
