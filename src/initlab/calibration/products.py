"""Recognize a product of a weight and a signal, and run it again at another scale."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from initlab.calibration.moments import same_for_all_examples
from initlab.calibration.origins import Origin, Origins
from initlab.calibration.tails import Step, split
from initlab.guards import map_tensors, tensors_in
from initlab.tracing import calls
from initlab.tracing.sizes import measurable
from initlab.tracing.spelled import SUMMED_PRODUCT

_CONVOLUTIONS = {f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)}
# The leading arguments of the functions that say which of them is the weight.
_SIGNATURES = {
    **dict.fromkeys(["linear", *_CONVOLUTIONS], ("input", "weight", "bias")),
    "bilinear": ("input1", "input2", "weight", "bias"),
    **dict.fromkeys(["embedding", "embedding_bag"], ("input", "weight")),
    "getitem": ("weight", "input"),
}
_LOOKUPS = {"embedding", "embedding_bag", "getitem"}
_WITH_ADDEND = {"addmm", "baddbmm", "addmv"}
_UNLABELLED = {
    *("matmul", "mm", "bmm", "mv", "grouped_mm", "einsum", "tensordot"),
    *("inner", "linalg_matmul", "linalg_multi_dot", "linalg_vecdot", SUMMED_PRODUCT),
    *_WITH_ADDEND,
}
LISTING = {"einsum", "linalg_multi_dot"}  # These may take their operands in a list.
_HALF = (torch.float16, torch.bfloat16)
OPERATIONS = _UNLABELLED | set(_SIGNATURES)


@dataclass(slots=True)
class Product:
    """One call that applies a weight to a signal and adds a bias.

    Its tail is what a hand-written layer does to the result afterwards.
    """

    operation: str
    function: Callable[..., Tensor]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    weight: Tensor
    origin: Origin
    signal: Tensor
    bias: Tensor | None
    tail: tuple[Step, ...] = ()

    @property
    def is_lookup(self) -> bool:
        """Whether the signal is a set of row numbers."""
        return self.operation in _LOOKUPS

    @property
    def layout(self) -> tuple[int, int]:
        """The fan-in, and the axis of the result that has the units."""
        leads = any(arg is self.weight for arg in self.args[:1])
        return calls.layout(self.operation, self.weight, self.signal, leads)

    def output(self, factor: float) -> Tensor:
        """Compute the result as it would be with the weight times ``factor``."""
        if factor == 1:
            result = self.function(*self.args, **self.kwargs)
        else:
            result = self._call(self.weight, self.weight * factor)
        for step in self.tail:
            result = step.apply(result)
        return result

    def parts(self) -> tuple[Tensor, Tensor | None, bool]:
        """Split the result into the weight's share and a rest that broadcasts to it.

        Both are in single precision at least: half precision may overflow before
        the weight is rescaled and not after. The flag says whether their sum is
        sure to have the precision and the layout of the model's own result.
        """
        device = "cpu" if self.weight.is_cpu else self.weight.device.type
        if torch.is_autocast_enabled(device) or self.weight.dtype in _HALF:
            with torch.autocast(device, enabled=False):
                return *self._in_single_precision()._parts(), False
        return *self._parts(), not self.tail

    def _in_single_precision(self) -> "Product":
        def widen(tensor: Tensor) -> Tensor:
            return tensor.float() if tensor.dtype in _HALF else tensor

        tensors = self.args, self.kwargs, self.bias
        args, kwargs, bias = map_tensors(widen, tensors)
        return replace(self, args=args, kwargs=kwargs, bias=bias)

    def _parts(self) -> tuple[Tensor, Tensor | None]:
        rest = self.bias
        if rest is None:
            share = self.function(*self.args, **self.kwargs)
        elif self.operation in _WITH_ADDEND:  # The addend may be the signal as well.
            share = self.function(*self.args, **self.kwargs | {"beta": 0})
            rest = rest * self.kwargs.get("beta", 1)
        else:
            share = self._call(rest, None)
            if self.operation in _CONVOLUTIONS:
                rest = rest.view(-1, *[1] * (self.weight.dim() - 2))
        return split(self.tail, share, rest) if self.tail else (share, rest)

    def picks_rows(self) -> bool:
        """Say whether it is a lookup, or a product with one-hot rows."""
        if self.is_lookup or not measurable(self.signal):
            return self.is_lookup
        return bool((self.signal.count_nonzero(-1) == 1).all())

    def signal_is_constant(self) -> bool:
        """Say whether every example and position brings the same signal."""
        rows = self.signal
        if self.is_lookup or rows.dim() < 2:
            return False
        if self.operation not in _CONVOLUTIONS:
            rows = rows.movedim(self.layout[1], -1).flatten(0, -2)
        return same_for_all_examples(rows)

    def _call(self, old: Tensor, new: Tensor | None) -> Tensor:
        """Repeat the call with one tensor replaced."""
        args = [new if arg is old else arg for arg in self.args]
        if self.operation in LISTING and isinstance(args[-1], list | tuple):
            args[-1] = [new if arg is old else arg for arg in args[-1]]
        kwargs = {name: new if arg is old else arg for name, arg in self.kwargs.items()}
        return self.function(*args, **kwargs)


def product_in(
    operation: str,
    function: Callable[..., Tensor],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    origins: Origins,
) -> Product | None:
    """Describe a call to one of ``OPERATIONS``, if it applies a weight to a signal."""
    if operation in _SIGNATURES:
        named = dict(zip(_SIGNATURES[operation], args, strict=False), **kwargs)
        weight, bias = named.get("weight"), named.get("bias")
        signal = named.get("input", named.get("input1"))
        if operation == "embedding" and args[0].is_floating_point():
            weight, signal = args[:2]  # The order in which an exported model has them.
        if named.get("max_norm") is not None:
            return None  # The rows are clipped, so they do not follow the factor.
        if operation == "getitem" and not _looks_up_rows(args[0], signal, origins):
            return None
    elif function.__name__ == f"{operation}_":
        return None  # A product is computed more than once, so not in place.
    else:
        operands = tensors_in([*args, *kwargs.values()])
        bias = operands[0] if operation in _WITH_ADDEND else None
        factors = operands[bias is not None :]
        known = [(t, o) for t in factors if (o := origins.of(t))]
        signals = [t for t in factors if origins.of(t) is None]
        signal = next(iter(signals or (t for t, o in known if o.masked)), None)
        weights = [t for t, o in known if o.parameters and t is not signal]
        weight = max(weights, key=Tensor.numel, default=None)
    origin = origins.of(weight)
    if origin is None or weight is None or signal is None:
        return None
    dense = weight.is_floating_point() and weight.layout == torch.strided
    if not (origin.parameters and dense):
        return None
    return Product(operation, function, args, kwargs, weight, origin, signal, bias)


def added_rows(
    add: Callable[..., Tensor],
    terms: Sequence[Any],
    origins: Origins,
    tables: Container[int],
) -> Product | None:
    """Describe the rows in ``signal + table[:length]`` as a lookup."""
    if len(terms) != 2:
        return None
    may_lead = add.__name__ != "add_"  # In place, a copy of the rows would get the sum.
    rows, signal = terms if may_lead and origins.of(terms[0]) else terms[::-1]
    origin = origins.of(rows)
    if origin is None or len(origin.parameters) != 1 or not origin.handles:
        return None
    (table,) = origin.parameters
    width = rows.shape[-1:].numel()
    is_bias = width in (1, rows.numel())  # One column, or one row.
    if id(table) not in tables or width != table.shape[1] or is_bias:
        return None
    if not (isinstance(signal, Tensor) and signal.dim()) or origins.of(signal):
        return None
    return Product("getitem", torch.clone, [rows], {}, rows, origin, rows, None)


def _looks_up_rows(table: Tensor, index: object, origins: Origins) -> bool:
    from_batch = isinstance(index, Tensor) and index.dim() and not origins.of(index)
    return bool(from_batch) and table.dim() == 2
