"""Notice a layer whose result becomes the weight of another, as in a hypernetwork.

Unit variance there would multiply the other layer's variance by its fan-in.
"""

import weakref
from collections.abc import Hashable

from torch import Tensor

from initlab.guards import base_of


class Results:
    """The results of one pass's layers, for as long as the model holds them."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Tensor], Hashable, int | None]] = {}

    def note(self, result: Tensor, layer: Hashable, indexed: bool) -> None:
        """Remember a layer's result, and whether it is some rows of a matrix."""
        base = base_of(result)
        width = None if indexed else result.shape[-1] if result.dim() else 0
        self._known[id(base)] = weakref.ref(base), layer, width

    def maker_of(self, operation: str, operand: Tensor) -> Hashable | None:
        """Return the layer behind a product's second operand, if that is a weight."""
        base = base_of(operand)
        reference, layer, width = self._known.get(id(base), (None, None, None))
        if reference is None or reference() is not base:
            return None
        if operation == "matmul":  # x @ w[rows].T, and not queries @ keys.T
            return layer if width is None and operand is not base else None
        # A result that keeps its width holds examples, to be compared with others.
        return layer if operand.shape[-1] != width else None
