"""The steps that finish a hand-written layer, as in ``(x @ w).T / sqrt(n) + b``."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from initlab.calibration.origins import CONVERTING, Origins
from initlab.guards import mapped
from initlab.tracing.calls import REARRANGING
from initlab.tracing.spelled import varying_axes

Kind = Literal["view", "cast", "gain", "bias", "offset"]


class Step(NamedTuple):
    """One function of a layer's result. Only a learned vector counts as a bias."""

    kind: Kind
    apply: Callable[[Tensor], Tensor]
    gain: float = 1.0


def step_in(
    operation: str,
    function: Callable[..., Tensor],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    before: Tensor,
    after: object,
    origins: Origins,
) -> Step | None:
    """Describe a call that turned one result into another, if it is such a step."""
    if not args or not isinstance(after, Tensor) or after.device != before.device:
        return None
    if not after.is_floating_point() or mapped(after):
        return None
    leads = args[0] is before
    kind: Kind | None = None
    if operation in REARRANGING or operation in CONVERTING:
        if leads and after.numel() == before.numel():
            kind = "view" if operation in REARRANGING else "cast"
    elif operation == "neg":
        kind = "gain"
    # In place on the other operand, a step could not be repeated.
    elif len(args) == 2 and after.shape == before.shape and after is not args[leads]:
        linear = leads or operation in ("add", "mul")
        kind = _arithmetic(operation, args[leads], origins) if linear else None
    if kind is None or "rounding_mode" in kwargs or "out" in kwargs:
        return None

    def apply(result: Tensor) -> Tensor:
        return function(*(result if arg is before else arg for arg in args), **kwargs)

    if kind != "gain":
        return Step(kind, apply)
    gain = apply(torch.ones([1] * before.dim(), device=before.device)).item()
    return Step(kind, apply, gain) if gain else None


def split(
    tail: Sequence[Step], share: Tensor, rest: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Take a weight's share of a result, and the rest of it, through the steps."""
    others = torch.zeros_like(share)
    if rest is not None:
        others += rest
    for kind, apply, _ in tail:
        if kind in ("view", "gain"):
            share = apply(share)
        if kind != "cast":  # Half precision might overflow before the rescaling.
            others = apply(others)
    return share, others


def _arithmetic(operation: str, other: Any, origins: Origins) -> Kind | None:
    origin = origins.of(other)
    learned = origin is not None and bool(origin.parameters)
    if operation in ("add", "sub") and origin:
        return "bias" if learned and len(varying_axes(other)) < 2 else "offset"
    if operation not in ("mul", "div", "truediv") or learned:
        return None
    single = isinstance(other, Tensor) and other.numel() == 1
    return "gain" if isinstance(other, Real) or single else None
