"""Notice a layer whose result becomes the weight of another, as in a hypernetwork.

Unit variance there would multiply the other layer's variance by its fan-in.
"""

import math
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from torch import Tensor

from initlab.guards import base_of, mapped, tensors_in
from initlab.tracing.sizes import measurable, size_of

_EQUATIONS = dict.fromkeys(["matmul", "bmm"], "ij,jk->ik")
_INFLATION = 2.0  # How many times a generated matrix must raise the variance to count.


class Results:
    """The results of one pass's layers, for as long as the model holds them."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Tensor], Hashable, int | None]] = {}

    def note(self, result: Tensor, layer: Hashable, indexed: bool) -> None:
        """Remember a layer's result, and whether it is some rows of a matrix."""
        base = base_of(result)
        width = None if indexed else result.shape[-1] if result.dim() else 0
        self._known[id(base)] = weakref.ref(base), layer, width

    def makers_of_weights(
        self, operation: str, args: Sequence[Any]
    ) -> Iterator[Hashable]:
        """Yield the layers whose results are the weight of a product of signals."""
        operands = tensors_in(args)
        for place, operand in enumerate(operands[:2]):
            base = base_of(operand)
            reference, layer, width = self._known.get(id(base), (None, None, None))
            if reference is None or reference() is not base:
                continue
            if operation == "linear" or operation.startswith("conv"):
                # A result that keeps its width holds examples, to compare with others.
                is_weight = place == 1 and operand.shape[-1] != width
            elif width is None:  # x @ w[rows].T, and not queries @ keys.T
                is_weight = place == 1 and operation == "matmul" and operand is not base
            else:
                equation = (
                    args[0] if operation == "einsum" else _EQUATIONS.get(operation)
                )
                is_weight = _is_folded(equation, operands, place, width)
            if is_weight:
                yield layer


def _is_folded(
    equation: object, operands: list[Tensor], place: int, width: int
) -> bool:
    """Say whether each example's ``width`` results act as a matrix of its own.

    Attention folds its results too, into heads, but both operands have those.
    """
    if len(operands) != 2 or not all(map(measurable, operands)):
        return False
    matrix, signal = operands[place], operands[1 - place]
    if not isinstance(equation, str) or base_of(matrix) is base_of(signal):
        return False
    inputs, _, kept = equation.replace(" ", "").replace("...", "").partition("->")
    letters = inputs.split(",")
    own, other = _axes(letters[place], matrix), _axes(letters[1 - place], signal)
    folded = {
        letter
        for letter, axis in own.items()
        if 0 < matrix.size(axis) * matrix.stride(axis) <= width
    }
    summed = folded & other.keys() - {*kept}
    # Queries in groups come first, and meet keys that have positions of their own.
    acts = place == 1 or other.keys() <= own.keys()
    if not (acts and summed and folded - other.keys()):
        return False
    # A gate or a rotation would pass unit variance on as it is.
    fan_in = math.prod(matrix.size(own[letter]) for letter in summed)
    return not mapped(signal) and fan_in * size_of(signal).rms ** 2 > _INFLATION


def _axes(letters: str, tensor: Tensor) -> dict[str, int]:
    """Map the letters of the last axes to those axes, if longer than one."""
    named = zip(letters[::-1], range(-1, -1 - tensor.dim(), -1), strict=False)
    return {letter: axis for letter, axis in named if tensor.size(axis) > 1}
