"""Apply dropout to the gradient alone.

Forward, its noise would pass for variation across examples. Backward it stays, at unit
gain, because it is what parts identical units. Inside a fused function it can only be
turned off.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from initlab.tracing.calls import DROPOUT, RECURRENT
from initlab.tracing.provenance import Provenance

FUSED = {"scaled_dot_product_attention", "rrelu", *RECURRENT}
_ALPHA = {"alpha_dropout", "feature_alpha_dropout"}
_KINDS = DROPOUT | _ALPHA
_SELU_LIMIT = 1.7581  # Alpha dropout sets a unit to minus this, and then rescales.
_NEVER = 1e-12  # A rate of zero picks a kernel that has no second derivative.


def turned_off(
    operation: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]] | None:
    """Return the arguments for one of ``FUSED`` without its noise, if it has any."""
    place, name, off = 4, "dropout_p", _NEVER
    if operation == "rrelu":
        place, name, off = 3, "training", False
    elif operation in RECURRENT:
        # A packed sequence has its batch sizes as a further argument.
        place, name, off = 5 + isinstance(args[3], Sequence), "dropout", 0.0
    if place < len(args) and args[place]:
        return (*args[:place], off, *args[place + 1 :]), kwargs
    return (args, {**kwargs, name: off}) if kwargs.get(name) else None


def gradient_only(
    operation: str,
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    provenance: Provenance,
) -> Tensor | None:
    """Return the result of a call if it is dropout on a signal, and otherwise None."""
    if operation == "mul":
        mask = provenance.dropout_mask(args)
        if mask is None or (mask is args[0] and func.__name__ == "mul_"):
            return None
        return _by_hand(func, args, mask)
    if operation not in _KINDS or id(args[0]) in provenance.own:
        return None
    if operation == "dropout" and len(args) == 3:  # As an exported model calls it.
        func, kwargs = functional.dropout, {"p": args[1], "training": args[2]}
    if not (kwargs.get("training") and kwargs["p"]):
        return None
    rate = kwargs["p"]
    restored = 1 + rate * _SELU_LIMIT**2 if operation in _ALPHA else 1 - rate
    result: Tensor = func(args[0], rate, True) * math.sqrt(restored)
    result.detach().copy_(args[0].detach())
    return result


def _by_hand(
    multiply: Callable[..., Tensor], factors: Sequence[Tensor], mask: Tensor
) -> Tensor:
    values = mask.float()
    # With the mask's shape, so that the product has the type that it would have had.
    mean = values.mean().to(torch.result_type(*factors)).expand_as(mask)
    result = multiply(*(mean if factor is mask else factor for factor in factors))
    unit = (values / values.square().mean().sqrt()).to(result.dtype)
    result.register_hook(lambda gradient: None if gradient is None else gradient * unit)
    return result
