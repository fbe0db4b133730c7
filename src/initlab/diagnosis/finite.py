"""Trace a NaN or an infinity to its source."""

import math

from initlab.diagnosis import thresholds
from initlab.diagnosis.evidence import Evidence
from initlab.diagnosis.remedies import for_the_jump
from initlab.diagnosis.report import Finding, owner
from initlab.tracing import Call, measurable, norm


def non_finite(evidence: Evidence) -> Finding | None:
    """Trace a NaN or an infinity back to a stored tensor, the batch or a call."""

    def found(module: str, value: float, message: str, fix: str) -> Finding:
        return Finding(
            "non-finite", "error", module, message, value, 1, fix, "pitfalls"
        )

    start = evidence.start
    gradients = {n: g for n, g in start.gradients.items() if not math.isfinite(g or 0)}
    failed = bool(gradients) or not start.finite
    for name, tensor in (evidence.parameters | evidence.buffers).items():
        # An infinite entry may be a mask, so it counts only if the pass failed.
        size = evidence.norms[name] if name in evidence.norms else norm(tensor)
        if math.isnan(size) or (failed and math.isinf(size) and name in evidence.norms):
            fix = f"initialize {name}; after to_empty, every tensor needs filling."
            return found(owner(name), size, f"{name} holds {size}.", fix)
    if not failed:
        return None
    first = next((c for c in start.calls if not math.isfinite(c.size.rms)), None)
    for index, tensor in enumerate(filter(measurable, evidence.inputs)):
        size = norm(tensor)
        if math.isnan(size) or (math.isinf(size) and index == 0):  # Others may mask.
            fix = "remove or fill in those entries of the data."
            return found("", size, f"The batch holds {size}.", fix)
    if first is not None and not start.finite:
        before = [call.size.rms for call in start.calls[: start.calls.index(first)]]
        message = f"The result of {first.operation} holds {first.size.rms}"
        if max(before, default=0) > thresholds.SIGNAL.warning:
            message += f", after the signal grew to {max(before):.2g}."
            fix = "draw the weights before it with variance 2 / fan_in or less."
            large = next(c for c in start.calls if c.size.rms > thresholds.ORDINARY)
            if jump := for_the_jump(evidence, large):
                fix = jump.fix
        elif zero := _zero_behind_weight(first, evidence):
            message += f", and its weight is computed from {zero}, which is zero."
            fix = f"start {zero} away from zero: a norm of it cannot be divided by."
        else:
            message += "."
            fix = "guard the division, root, logarithm or mask just before it."
        return found(first.module, first.size.rms, message, fix)
    if not start.finite:
        message = "Every layer is finite, but the output or the loss is not."
        fix = "guard the division, root or logarithm that follows the last layer."
        return found("", math.nan, message, fix)
    name, value = [*gradients.items()][-1]
    spoiled = [c.module for c in start.calls if not math.isfinite(c.gradient or 0)]
    message = f"The output is finite, but the gradient of {name} is {value}."
    fix = "add a small constant inside any root or norm of zero, or shrink the weights."
    module = spoiled[-1] if spoiled else owner(name)
    return found(module, value or math.nan, message, fix)


def _zero_behind_weight(call: Call, evidence: Evidence) -> str | None:
    """Name a zero matrix from which a call derives its weight, as weight norm does."""
    if call.direct or not (call.source and math.isfinite(call.source.rms)):
        return None
    zeros = [name for name in evidence.matrices(call) if not evidence.norms[name]]
    return max(zeros, key=lambda name: evidence.parameters[name].numel(), default=None)
