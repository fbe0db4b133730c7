"""Recognize a matrix product or a softmax that is written out in steps."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from initlab.guards import base_of

SUMMED_PRODUCT = "summed_product"
# For each last step, the function whose result it may complete.
_EARLIER = {"sum": "mul", "mean": "mul", "div": "exp"}
STEPS = {*_EARLIER, *_EARLIER.values()}


class Whole(NamedTuple):
    """A last step, restated as one call that stands for all of them."""

    operation: str
    function: Callable[..., Any]
    args: Sequence[Any]


class Spelling:
    """Remembers the latest call of each function that may begin such steps."""

    def __init__(self) -> None:
        self._begun: dict[str, tuple[weakref.ref[Tensor], int, Sequence[Any]]] = {}

    def note(self, operation: str, args: Sequence[Any], result: object) -> None:
        """Take in a call to one of ``STEPS``."""
        if args and isinstance(result, Tensor) and operation in _EARLIER.values():
            self._begun[operation] = weakref.ref(result), _version(result), args

    def completed(
        self,
        operation: str,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        owns: Callable[[object], bool],
    ) -> Whole | None:
        """Return what a call to one of ``STEPS`` completes, if anything.

        ``owns`` says whether a tensor is the model's, and owes nothing to the batch.
        """
        if not args or _EARLIER.get(operation) not in self._begun:
            return None
        reference, version, earlier = self._begun[_EARLIER[operation]]
        begun: Tensor = args[0]
        if reference() is not begun or _version(begun) != version or owns(begun):
            return None
        if operation == "div":
            by_tensor = len(args) == 2 and not kwargs and isinstance(args[1], Tensor)
            return _softmax(func, args, earlier[0]) if by_tensor else None
        del self._begun["mul"]  # A second sum of the same terms is no second layer.
        factors = sorted(earlier, key=owns)
        weighted = [*map(owns, factors)] == [False, True]
        return _product(func, args, kwargs, *factors) if weighted else None


def _version(tensor: Tensor) -> int:
    """Count the changes made in place, which inference mode does not."""
    return 0 if tensor.is_inference() else tensor._version


def _product(
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    signal: object,
    weight: Tensor,
) -> Whole | None:
    """Restate ``(signal * weight).sum(axes)``, with the signal's inputs last."""
    terms = args[0]
    axes = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
    if not isinstance(signal, Tensor) or signal is terms or axes is None:
        return None  # In place, the signal is gone.
    given = axes if isinstance(axes, Sequence) else [axes]
    summed = {axis - terms.dim() * (axis >= 0) for axis in given}
    own = varying_axes(weight)
    shared = own & varying_axes(signal)
    # Its units read the same signal. A gain before pooling, or an average, has none.
    matrix = own > shared or (own == summed and base_of(weight).dim() == 2)
    if not (matrix and summed and summed <= shared):
        return None

    def again(inputs: Tensor, scaled: Tensor, terms: Tensor) -> Any:
        return func(terms if scaled is weight else signal * scaled, *args[1:], **kwargs)

    blank = (a for a in range(1 - signal.dim(), 0) if signal.shape[a] == 1)
    joined = [*blank, *summed]
    inputs = signal.movedim(joined, [*range(-len(joined), 0)]).flatten(-len(joined))
    return Whole(SUMMED_PRODUCT, again, (inputs, weight, terms))


def varying_axes(tensor: Tensor) -> set[int]:
    """Return the axes, counted from the last, along which a tensor is not broadcast."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return set()
    axes = range(-tensor.dim(), 0)
    return {axis for axis in axes if tensor.shape[axis] > 1 and tensor.stride(axis)}


def _softmax(
    divide: Callable[..., Any], args: Sequence[Tensor], logits: Tensor
) -> Whole | None:
    """Restate ``powers / totals``, if those are the powers' sums along one axis."""
    powers, totals = args
    axes = varying_axes(powers) - varying_axes(totals)
    if len(axes) == 1:
        with suppress(RuntimeError):  # Inside vmap, or the shapes do not fit.
            sums = powers.detach().sum([*axes], keepdim=True, dtype=totals.dtype)
            if sums.allclose(totals.detach(), rtol=0.01, atol=1e-4):
                return Whole("softmax", lambda *_: divide(*args), (logits, *axes))
    return None
