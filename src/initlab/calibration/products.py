"""Recognize a product of a weight and a signal, and run it again at another scale."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from initlab.calibration.moments import same_for_all_examples
from initlab.calibration.origins import Origin, Origins
from initlab.guards import map_tensors, tensors_in
from initlab.tracing.sizes import real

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
    *_WITH_ADDEND,
}
_HALF = (torch.float16, torch.bfloat16)
OPERATIONS = _UNLABELLED | set(_SIGNATURES)
WEIGHT_SECOND = {"linear", "matmul", *_CONVOLUTIONS}


@dataclass(slots=True)
class Product:
    """One call whose result is ``gain * (weight applied to signal + bias) + offset``.

    The gain and offset are what the layer's module does to the result afterwards.
    """

    operation: str
    function: Callable[..., Tensor]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    weight: Tensor
    origin: Origin
    signal: Tensor
    bias: Tensor | None
    gain: float = 1.0
    offset: Tensor | None = None

    @property
    def is_lookup(self) -> bool:
        """Whether the signal is a set of row numbers."""
        return self.operation in _LOOKUPS

    def output(self, factor: float) -> Tensor:
        """Compute the result as it would be with the weight times ``factor``."""
        if factor == 1:
            result = self.function(*self.args, **self.kwargs)
        else:
            result = self._call(self.weight, self.weight * factor)
        result = result if self.gain == 1 else result * self.gain
        return result if self.offset is None else result + self.offset

    def then(self, gain: float, offset: Tensor | None) -> "Product":
        """Return this product followed by a multiplication and an addition."""
        if self.offset is not None:
            offset = self.offset * gain + (0 if offset is None else offset)
        return replace(self, gain=self.gain * gain, offset=offset)

    def parts(self) -> tuple[Tensor, Tensor | None, bool]:
        """Split the result into the weight's share and a rest that broadcasts to it.

        Both are in single precision at least: half precision may overflow before
        the weight is rescaled and not after. The flag says whether that is also the
        precision in which the model computes them.
        """
        device = "cpu" if self.weight.is_cpu else self.weight.device.type
        if torch.is_autocast_enabled(device) or self.weight.dtype in _HALF:
            with torch.autocast(device, enabled=False):
                return *self._in_single_precision()._parts(), False
        return *self._parts(), True

    def _in_single_precision(self) -> "Product":
        def widen(tensor: Tensor) -> Tensor:
            return tensor.float() if tensor.dtype in _HALF else tensor

        tensors = self.args, self.kwargs, self.bias
        args, kwargs, bias = map_tensors(widen, tensors)
        return replace(self, args=args, kwargs=kwargs, bias=bias)

    def _parts(self) -> tuple[Tensor, Tensor | None]:
        bias, offset = self.bias, None if self.offset is None else real(self.offset)
        if bias is None:
            share, rest = self.function(*self.args, **self.kwargs), offset
        else:
            addend = self.operation in _WITH_ADDEND
            share = self._call(bias, torch.zeros_like(bias) if addend else None)
            scale = self.gain * self.kwargs.get("beta", 1)
            rest = bias if scale == 1 else bias * scale
            if self.operation in _CONVOLUTIONS:
                rest = rest.view(-1, *[1] * (self.weight.dim() - 2))
            rest = rest if offset is None else rest + offset
        return share if self.gain == 1 else share * self.gain, rest

    def signal_is_constant(self) -> bool:
        """Say whether every example and position brings the same signal."""
        rows = self.signal
        if self.is_lookup or rows.dim() < 2:
            return False
        if self.operation not in _CONVOLUTIONS:
            rows = rows.flatten(0, -2)
        return same_for_all_examples(rows)

    def _call(self, old: Tensor, new: Tensor | None) -> Tensor:
        """Repeat the call with one tensor replaced."""
        args = [new if arg is old else arg for arg in self.args]
        if self.operation == "einsum" and isinstance(args[-1], list | tuple):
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


def _looks_up_rows(table: Tensor, index: object, origins: Origins) -> bool:
    from_batch = isinstance(index, Tensor) and index.dim() and not origins.of(index)
    return bool(from_batch) and table.dim() == 2
