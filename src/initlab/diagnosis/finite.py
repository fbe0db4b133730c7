"""Trace a NaN or an infinity to its source."""

import math

from initlab.diagnosis.evidence import Evidence, Pass
from initlab.diagnosis.remedies import STANDARDIZE, for_the_jump
from initlab.diagnosis.report import Finding, owner
from initlab.diagnosis.thresholds import ORDINARY, SIGNAL
from initlab.tracing import Call, measurable, norm

_CLEAN = "remove or fill in those entries of the data."


def non_finite(evidence: Evidence) -> Finding | None:
    """Trace a NaN or an infinity back to a stored tensor, the batch or a call."""
    start = evidence.start
    gradients = {n: g for n, g in start.gradients.items() if not math.isfinite(g or 0)}
    failed = bool(gradients) or not start.finite
    if (stored := _in_the_model(evidence, failed)) or not failed:
        return stored
    for index, tensor in enumerate(filter(measurable, evidence.inputs)):
        size = norm(tensor)
        if math.isnan(size) or (math.isinf(size) and index == 0):  # Others may mask.
            return _found("", size, f"The batch holds {size}.", _CLEAN)
    if start.finite:
        return _in_the_gradient(*gradients.popitem(), start)
    first = next((c for c in start.calls if not math.isfinite(c.size.rms)), None)
    return _in_a_call(first, evidence) if first else _at_the_end(start)


def _found(
    module: str, value: float, message: str, fix: str, chapter: str = "pitfalls"
) -> Finding:
    return Finding("non-finite", "error", module, message, value, 1, fix, chapter)


def _in_the_model(evidence: Evidence, failed: bool) -> Finding | None:
    # Unless the pass failed, an infinity may be a mask, and a lone NaN a placeholder.
    buffers = {n: norm(b) for n, b in evidence.buffers.items() if failed or b.dim()}
    spoiled = {
        name: size
        for name, size in (evidence.norms | buffers).items()
        if math.isnan(size) or (failed and math.isinf(size) and name not in buffers)
    }
    if not spoiled:
        return None
    used = (name for call in evidence.start.calls for name in call.weights)
    name = next(name for name in (*used, *spoiled) if name in spoiled)
    fix = f"initialize {name}; after to_empty, every tensor needs filling."
    return _found(owner(name), spoiled[name], f"{name} holds {spoiled[name]}.", fix)


def _in_a_call(first: Call, evidence: Evidence) -> Finding:
    calls, value = evidence.start.calls, first.size.rms
    before = [call.size.rms for call in calls[: calls.index(first)]]
    entering = first.source.rms if first.source else 1.0
    message = f"The result of {first.operation} holds {value}"
    fix, chapter = (
        "guard the division, root, logarithm or mask just before it.",
        "pitfalls",
    )
    if max(before, default=0) > SIGNAL.warning:
        message += f", after the signal grew to {max(before):.2g}"
        fix = "draw the weights before it with variance 2 / fan_in or less."
        large = next(call for call in calls if call.size.rms > ORDINARY)
        if jump := for_the_jump(evidence, large):
            fix = jump.fix
        chapter = "layer-scale"
    elif zero := _zero_behind_weight(first, evidence):
        message += f", and its weight is computed from {zero}, which is zero"
        fix = f"start {zero} away from zero: a norm of it cannot be divided by."
    elif not (before or evidence.inputs or math.isfinite(entering)):
        message += ", and so does its input"
        fix = f"{_CLEAN} If the data are finite, {fix}"
    elif not before and SIGNAL.warning < entering < math.inf:
        message += f", and its input has rms {entering:.2g}"
        fix, chapter = STANDARDIZE, "layer-scale"
    return _found(first.module, value, f"{message}.", fix, chapter)


def _at_the_end(run: Pass) -> Finding:
    if all(math.isfinite(output.size.rms) for output in run.outputs):
        message = "The output is finite, but the loss is not."
        fix = (
            "check that the targets are finite and not all ignored, compute the loss "
            "in float32, and guard any division, root or logarithm in it."
        )
    else:
        message = "Every layer is finite, but the output is not."
        fix = "guard the division, root or logarithm that follows the last layer."
    return _found("", math.nan, message, fix)


def _in_the_gradient(name: str, value: float | None, run: Pass) -> Finding:
    spoiled = [c.module for c in run.calls if not math.isfinite(c.gradient or 0)]
    message = f"The output is finite, but the gradient of {name} is {value}."
    fix = "add a small constant inside any root or norm of zero, or shrink the weights."
    if run.growth and any((o.gradient or 0) > SIGNAL.error for o in run.outputs):
        fix = f"pass the loss without a GradScaler's factor. If it has none, {fix}"
    return _found(
        spoiled[-1] if spoiled else owner(name), value or math.nan, message, fix
    )


def _zero_behind_weight(call: Call, evidence: Evidence) -> str | None:
    """Name a zero matrix from which a call derives its weight, as weight norm does."""
    if call.direct or not (call.source and math.isfinite(call.source.rms)):
        return None
    zeros = [name for name in evidence.matrices(call) if not evidence.norms[name]]
    return max(zeros, key=lambda name: evidence.parameters[name].numel(), default=None)
