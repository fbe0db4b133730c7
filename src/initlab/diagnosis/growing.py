"""Gradients that grow on their way back, and units that are saturated."""

from initlab.diagnosis import measures
from initlab.diagnosis.evidence import Evidence, Pass
from initlab.diagnosis.remedies import ORTHOGONAL, Remedy, for_the_jump
from initlab.diagnosis.report import Finding, count, severity_of
from initlab.diagnosis.thresholds import (
    AMPLIFICATION,
    SATURATION,
    SOFTMAX_SATURATION,
    Limits,
)
from initlab.tracing import Call
from initlab.tracing.candidates import GATED

ATTENTION = {"softmax", "scaled_dot_product_attention"}
GATES = {*ATTENTION, *GATED}  # The functions that choose among signals.


def chaos(run: Pass) -> Finding | None:
    """Find a layer at which a small disturbance grows large by the output."""
    gains = measures.amplifications(run)
    worst = max((gain for _, gain in gains), default=0.0)
    if not worst > AMPLIFICATION.warning:
        return None
    # With skip connections, training damps the branches: ResNet-50 starts this way.
    shortcuts = measures.has_shortcuts(run)
    if shortcuts and worst <= AMPLIFICATION.error:
        return None
    steep = [call for call, gain in gains if gain > AMPLIFICATION.warning]
    message = (
        f"The gradient grows on its way back: a small relative change in an early "
        f"layer is {worst:.2g} times as large at the output."
    )
    operations = [call.operation for call in run.calls]
    if steep[-1].steps:
        fix, chapter = ORTHOGONAL, "recurrent-networks"
    elif operations.count("batch_norm") > 1:
        fix = "use residual blocks, and start each block's last gain at zero."
        chapter = "residual-networks"
    else:
        fix = "shrink the hidden weights until the gradient is level with depth."
        chapter = "gains" if "sin" in operations else "edge-of-chaos"
    excused = shortcuts or measures.starved_batch_norm(run)
    # A steep first layer only picks high frequencies, as a sine network means it to.
    later = [g for call, g in gains if call not in run.products[:1]]
    # A recurrence fails sooner, since one change to its weights acts at every step.
    fatal = max(later, default=0.0) > AMPLIFICATION.error or any(c.steps for c in steep)
    severity = severity_of(fatal and not excused)
    module = steep[-1].module  # The first that the backward pass meets.
    return Finding("exploding", severity, module, message, worst, 1, fix, chapter)


def saturation(evidence: Evidence) -> Finding | None:
    """Find bounded functions whose outputs mostly lie where they are flat."""
    run = evidence.start

    def limits(call: Call) -> Limits:
        return SOFTMAX_SATURATION if call.operation in ATTENTION else SATURATION

    # With no gradient to block, a function is only preprocessing the data.
    passed = [call for call in run.calls if call.gradient is not None]
    flat = [call for call in passed if call.saturated > limits(call).warning]
    if not flat:
        return None
    stuck = [c for c in flat if c.saturated > limits(c).error and not _is_held(c)]
    first = flat[0]
    function = "the tanh inside " * (first.operation in GATED) + first.operation
    message = (
        f"{first.saturated:.0%} of the outputs of {function} lie where it is "
        f"flat ({count(len(flat), 'call')} affected)."
    )
    _, fix, chapter = for_the_jump(evidence, first) or _remedy(first)
    # One attention or recurrent call stands for many: it acts at every position.
    inner = (call for call in passed if call is not run.calls[-1])
    mixers = [call for call in inner if call.operation in GATES and len(call.shape) > 2]
    most = _in_a_row(mixers, run) <= 2 and any(call in mixers for call in stuck)
    severity = severity_of(_in_a_row(stuck, run) > 1 or most)
    return Finding(
        "saturation", severity, first.module, message, first.saturated, 0, fix, chapter
    )


def _in_a_row(calls: list[Call], run: Pass) -> int:
    """Count calls, but only once if they are side by side, as in a Siamese pair."""
    return len({(run.heights[call], call.operation) for call in calls})


def _remedy(first: Call) -> Remedy:
    fix = "draw the weights that feed each such call with variance 1 / fan_in."
    if first.operation in GATED:
        fix = "draw its weights with variance 1 / fan_in, and zero that tanh's bias."
    if _is_held(first):
        fix = "shrink the weights or the bias before it, unless it is a shut gate."
    chapter = "transformers" if first.operation in ATTENTION else "layer-scale"
    return Remedy(first.module, fix, chapter)


def _is_held(call: Call) -> bool:
    """Say whether a flat function gives every example about the same result."""
    full_size = call.size.rms if call.operation in GATES else max(call.size.rms, 0.5)
    # A recurrent cell's candidate carries the signal, so it is never a shut gate.
    return call.spread <= full_size / 4 and call.operation not in GATED
