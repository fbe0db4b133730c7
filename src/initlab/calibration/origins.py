"""Follow parameters through the arithmetic that turns them into a layer's weight.

A layer may multiply by a transposed, sliced, cast, masked or normalized parameter. To
rescale that weight we need a *handle*: a parameter, or a slice of one, to which the
weight is proportional. Under weight norm the handle is the length ``g``; under
spectral norm there is none.
"""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn, strided

from initlab.guards import mapped, tensors_in
from initlab.snapshots import memory
from initlab.tracing.calls import REARRANGING

CONVERTING = {"to", "type", "type_as", "float", "double", "half", "bfloat16"}
# Proportional to the first argument. Any other tensor is a shape, a type or a mask.
_LINEAR = {
    *REARRANGING,
    *CONVERTING,
    *("flip", "narrow", "chunk", "split", "split_with_sizes", "unbind"),
    *("expand", "expand_as", "repeat", "clone", "detach", "data", "neg"),
    *("tril", "triu", "dropout", "abs", "pad", "roll", "rot90", "interpolate"),
    *("tile", "sum", "mean"),
}
# The same, provided that the other tensor owes nothing to the batch.
_LINEAR_IN_FIRST = {"div", "truediv", "index_select", "gather", "repeat_interleave"}
# Proportional to whatever all their operands are proportional to.
_JOINING = {"cat", "concat", "concatenate", "stack", "hstack", "vstack", "block_diag"}
_BILINEAR = {"mul", "matmul", "mm", "bmm", "einsum", "kron", "outer"}
_MASKING = {"mul", "where", "masked_fill"}


class Origin(NamedTuple):
    """The parameters behind a tensor that owes nothing to the batch.

    The exception is a ``masked`` one, whose zeros may have come from anywhere.
    """

    parameters: tuple[Tensor, ...] = ()
    handles: tuple[Tensor, ...] = ()
    masked: bool = False


def place(handle: Tensor) -> Hashable:
    """Identify a handle by its memory, so that ties and transposes count as one."""
    if isinstance(handle, nn.Parameter):
        return handle.get_device(), handle.data_ptr(), handle.numel()
    axes = frozenset(zip(handle.stride(), handle.shape, strict=True))
    return handle.get_device(), handle.data_ptr(), axes


class Origins:
    """The origin of each of a model's own tensors, and of those made from them."""

    def __init__(self, parameters: Sequence[Tensor], constants: Sequence[Tensor]):
        self._known = {id(t): (weakref.ref(t), Origin()) for t in constants}
        for p in parameters:
            handles = (p,) if p.layout == strided else ()
            self._known[id(p)] = (weakref.ref(p), Origin((p,), handles))

    def copy(self) -> "Origins":
        """Return a record that one pass may add to."""
        twin = Origins((), ())
        twin._known = self._known.copy()
        return twin

    def of(self, value: object) -> Origin | None:
        """Return a tensor's origin, or None if it may depend on the batch."""
        entry = self._known.get(id(value))
        return entry[1] if entry and entry[0]() is value else None

    def follow(self, operation: str, operands: list[Tensor], result: Any) -> None:
        """Note the origin of what an operation returned."""
        if operation in _LINEAR:
            operands = operands[:1]
        found = [self.of(t) or (None if t.dim() else Origin()) for t in operands]
        picked = _picked(operands, found, result) if operation in _MASKING else ()
        origins = [origin for origin in found if origin is not None]
        own = (picked or len(origins) == len(found)) and any(map(self.of, operands))
        masked = len(origins) < len(found) or any(o.masked for o in origins)
        if operation.endswith("_like"):
            origins = []  # Only the shape is read.
        for tensor in tensors_in(result):
            if isinstance(tensor, nn.Parameter):
                continue
            if not own:
                self._known.pop(id(tensor), None)  # An in-place operation.
                continue
            parameters = {id(p): p for origin in origins for p in origin.parameters}
            handles = picked or _handles(operation, operands, origins, tensor)
            origin = Origin(tuple(parameters.values()), handles, masked)
            self._known[id(tensor)] = (weakref.ref(tensor), origin)


def _picked(
    operands: list[Tensor], origins: list[Origin | None], result: Tensor
) -> tuple[Tensor, ...]:
    """Return a matrix's handles, if a mask has only zeroed some of its entries."""
    scaled = [(t, o) for t, o in zip(operands, origins, strict=True) if o and o.handles]
    if len(operands) != 2 or len(scaled) != 1 or result.layout != strided:
        return ()
    ((matrix, origin),) = scaled
    # A mask made from the matrix's own values may change when it is rescaled.
    uses = [id(p) for o in origins if o for p in o.parameters]
    if matrix.dim() < 2 or matrix.shape != result.shape or len(set(uses)) < len(uses):
        return ()
    if result is matrix or mapped(result):  # In place, the old entries are gone.
        return ()
    return origin.handles if ((result == matrix) | (result == 0)).all() else ()


def _handles(
    operation: str, operands: list[Tensor], origins: list[Origin], result: Tensor
) -> tuple[Tensor, ...]:
    if operation in _LINEAR:
        return tuple(_narrowed(handle, result) for handle in origins[0].handles)
    if operation == "weight_norm":
        return origins[1].handles
    if operation in _JOINING or (operation in ("add", "sub") and len(operands) == 2):
        shared = set.intersection(*({*map(id, origin.handles)} for origin in origins))
        return tuple(h for h in origins[0].handles if id(h) in shared)
    factors = origins if operation in _BILINEAR else []
    if operation in _LINEAR_IN_FIRST:
        factors = origins[:1]
    # A parameter that enters twice, as in w / w.norm(), is no longer a plain factor.
    uses = [id(p) for origin in origins for p in origin.parameters]
    repeated = {
        memory(p) for o in origins for p in o.parameters if uses.count(id(p)) > 1
    }
    return tuple(h for o in factors for h in o.handles if memory(h) not in repeated)


def _narrowed(handle: Tensor, result: Tensor) -> Tensor:
    """Give a slice its own handle: attention packs three layers into one matrix."""
    smaller = 0 < result.numel() < handle.numel() and 0 not in result.stride()
    return result if smaller and memory(result) == memory(handle) else handle
