"""Measure where a bounded function is flat when its name says nothing.

It may be a clamp, or be written by hand. Its slope is the ratio of the gradients on
its two sides.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from initlab.tracing.calls import ACTIVATIONS, Call
from initlab.tracing.saturation import share_of
from initlab.tracing.sizes import measurable, real

LARGE = 2.0  # A smaller input leaves under a fifth of a tanh's outputs flat.
FLAT_SLOPE = 0.02  # For outputs between -1 and 1: that of tanh at 0.99.


def squashed_call(calls: Sequence[Call], signal: Tensor) -> Call | None:
    """Find a latest call whose large result reaches a layer piled up at two bounds."""
    known = (c for c in reversed(calls[-2:]) if c.weights or c.operation in ACTIVATIONS)
    call = next(known, None)
    if not (call and call.size.rms > LARGE and call.weights and call.node):
        return None
    if call.shape != signal.shape or not (signal.grad_fn and measurable(signal)):
        return None
    values = real(signal)
    low, high = values.aminmax()
    margin = (high - low) / 20
    piles = share_of(values < low + margin), share_of(values > high - margin)
    # A step has nothing in between, and only the slope that its author gave it.
    return call if min(piles) > 0.2 and sum(piles) < 1 - 0.5 / values.numel() else None


def follow_slope(before: Call, function: Call, result: Tensor) -> None:
    """Have the backward pass set ``saturated`` for a function of an earlier call."""
    low, high = real(result).aminmax()
    limit = FLAT_SLOPE * (high - low).item() / 2
    arrived: list[Tensor | None] = []
    place = result.output_nr

    def compare(gradients: Sequence[Tensor | None]) -> None:
        outer, inner = arrived.pop() if arrived else None, gradients[0]
        if outer is not None and inner is not None and outer.shape == inner.shape:
            flat = real(inner).abs() < limit * real(outer).abs()
            function.saturated = share_of(flat[outer != 0])

    outer_node: Any = result.grad_fn
    inner_node: Any = before.node
    outer_node.register_prehook(lambda gradients: arrived.append(gradients[place]))
    inner_node.register_prehook(compare)
