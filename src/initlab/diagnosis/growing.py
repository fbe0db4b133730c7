"""Signals and gradients that grow, and the units that they saturate."""

import math

from initlab.diagnosis import measures
from initlab.diagnosis.evidence import Pass
from initlab.diagnosis.fading import REDRAW
from initlab.diagnosis.report import Finding, count, severity_of
from initlab.diagnosis.thresholds import (
    AMPLIFICATION,
    ORDINARY,
    OUTPUT_PEAK,
    SATURATION,
    SIGNAL,
    SOFTMAX_SATURATION,
    Limits,
)
from initlab.tracing import Call
from initlab.tracing.candidates import GATED

ATTENTION = {"softmax", "scaled_dot_product_attention"}
# The functions that choose among signals, and the chapter on each.
GATES = {
    **dict.fromkeys(ATTENTION, "transformers"),
    **dict.fromkeys(GATED, "recurrent-networks"),
}


def too_large(run: Pass) -> Finding | None:
    """Blame a large output on the last layer, or on a signal that grew before it."""
    heads = [head for head in run.heads if head.gradient is not None]
    if not heads:
        return None
    signal = max((h.source.rms for h in heads if h.source), default=0.0)
    # A final softmax or sigmoid hides the size of what it was given.
    squashed = any(call.saturated > SATURATION.warning for call in run.calls[-1:])
    output = max(run.outputs or heads, key=lambda call: call.spread)
    # A result much larger than any output has been normalized on the way.
    bare = [h for h in heads if squashed or h.spread <= 2 * output.spread]
    head = max(bare or heads, key=lambda call: call.size.rms)
    peak = max(run.peak, 2 * head.spread * squashed)
    # Only what layers take in and give out: another tensor may be an additive mask.
    layers = [call for call in run.calls if call.fan_in or "norm" in call.operation]
    largest = max(size.rms for c in layers for size in (c.size, c.source) if size)
    mistaken = squashed or not measures.size_is_earned(run)
    # Under a squared error the gradient grows with the output, so less is too much.
    varies = head.spread if squashed else min(output.spread, head.spread)
    overshoots = mistaken and varies > ORDINARY and measures.squared_error(run, head)
    peak = max(peak, varies) if overshoots else peak
    loud = overshoots or (mistaken and peak > OUTPUT_PEAK.warning)
    fatal = overshoots or (loud and peak > OUTPUT_PEAK.error) or signal > SIGNAL.error
    # Otherwise it is the data that are large, and a normalization has dealt with them.
    grew = any(call.size.rms > ORDINARY for call in layers)
    if (
        signal > SIGNAL.warning
        or (signal > ORDINARY and loud)
        or (largest > SIGNAL.error and grew and not loud)
    ):
        first = next((c for c in run.calls if c.size.rms > ORDINARY), head)
        message = f"The signal grows to rms {largest:.2g}; outputs reach {peak:.2g}."
        fix, chapter = REDRAW, "kaiming"
        if not first.weights and first is not head:  # No weight did it, so a sum did.
            fix = "start the last weight or gain of each residual branch at zero."
            chapter = "residual-networks"
        severity = severity_of(fatal)
        return Finding(
            "exploding", severity, first.module, message, largest, 1, fix, chapter
        )
    if not loud:
        return None
    message = (
        f"An example's largest output is typically {peak:.2g} from the mean, so the "
        "first steps go to undoing confident mistakes."
    )
    if run.growth is None:
        message += " If the model is trained, they may be right: pass loss= to check."
    weight = head.weights[0]
    fix, chapter = f"divide {weight} by {peak:.2g}.", "heads-and-adapters"
    if gain := _gain_after(head, output, run):
        head = gain
        fix = f"start {gain.weights[0]} so that its factor is {peak:.2g} times smaller."
    elif any(call.fan_in == 1 and weight in call.weights for call in run.calls):
        std = head.fan_in**-0.5
        fix = f"draw the tied {weight} with the head's std, {std:.2g} or less."
        chapter = "transformers"
    severity = severity_of(fatal)
    return Finding(
        "output-scale", severity, head.module, message, peak, 1, fix, chapter
    )


def _gain_after(head: Call, output: Call, run: Pass) -> Call | None:
    """Find what sets the output's size after the head: a temperature or a last norm."""
    for call in run.calls[run.calls.index(head) + 1 :]:
        if not call.fan_in and call.source and call.spread > ORDINARY * call.source.rms:
            return call
        if call in run.normalizations and math.isclose(
            call.size.rms, output.size.rms, rel_tol=1e-3
        ):
            return call
    return None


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
        fix = "draw the recurrent weights with orthogonal_, at gain 1."
        chapter = "recurrent-networks"
    elif operations.count("batch_norm") > 1:
        fix = "use residual blocks, and start each block's last gain at zero."
        chapter = "residual-networks"
    else:
        fix = "shrink the hidden weights until the gradient is level with depth."
        chapter = "edge-of-chaos"
    excused = shortcuts or measures.starved_batch_norm(run)
    # A steep first layer only picks high frequencies, as a sine network means it to.
    later = [g for call, g in gains if call not in run.products[:1]]
    # A recurrence fails sooner, since one change to its weights acts at every step.
    fatal = max(later, default=0.0) > AMPLIFICATION.error or any(c.steps for c in steep)
    severity = severity_of(fatal and not excused)
    module = steep[-1].module  # The first that the backward pass meets.
    return Finding("exploding", severity, module, message, worst, 1, fix, chapter)


def saturation(run: Pass) -> Finding | None:
    """Find bounded functions whose outputs mostly lie where they are flat."""

    def limits(call: Call) -> Limits:
        return SOFTMAX_SATURATION if call.operation in ATTENTION else SATURATION

    # With no gradient to block, a function is only preprocessing the data.
    passed = (call for call in run.calls if call.gradient is not None)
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
    fix = "draw the weights that feed it with variance 1 / fan_in."
    if first.operation in GATED:
        fix = "draw its weights with variance 1 / fan_in, and zero that tanh's bias."
    if _is_held(first):
        fix = "shrink the weights or the bias before it, unless it is a shut gate."
    chapter = GATES.get(first.operation, "layer-scale")
    # One attention or recurrent call stands for many: it acts at every position.
    mixers = [c for c in run.calls[:-1] if c.operation in GATES and len(c.shape) > 2]
    most = len(mixers) <= 2 and any(call in mixers for call in stuck)
    severity = severity_of(len(stuck) > 1 or most)
    return Finding(
        "saturation", severity, first.module, message, first.saturated, 0, fix, chapter
    )


def _is_held(call: Call) -> bool:
    """Say whether a flat function gives every example about the same result."""
    full_size = call.size.rms if call.operation in GATES else max(call.size.rms, 0.5)
    # A recurrent cell's candidate carries the signal, so it is never a shut gate.
    return call.spread <= full_size / 4 and call.operation not in GATED
