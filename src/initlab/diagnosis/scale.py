"""Faults of scale. They show in many places at once, so one cause is picked."""

from collections import defaultdict
from dataclasses import replace

from initlab.diagnosis import measures
from initlab.diagnosis.evidence import Evidence, Pass
from initlab.diagnosis.report import Finding, count, severity_of
from initlab.diagnosis.thresholds import (
    AMPLIFICATION,
    DEEP,
    GATE_SATURATION,
    LEVERAGE,
    LEVERAGE_OF_DATA,
    NEGLIGIBLE,
    ORDINARY,
    OUTPUT_PEAK,
    SATURATION,
    SIGNAL,
    Limits,
)
from initlab.tracing import Call

# The functions that choose among signals, and the chapter on each.
GATES = {
    **dict.fromkeys(["softmax", "scaled_dot_product_attention"], "transformers"),
    "lstm": "recurrent-networks",
}
REDRAW = (
    "draw each weight with variance gain^2 / fan_in (kaiming_normal_ for ReLU) and "
    "zero the biases, or call initlab.calibrate_."
)


def scale_findings(evidence: Evidence) -> list[Finding]:
    """Return the cause that explains the worst symptom, and any lesser second cause."""
    start = evidence.start
    saturated, chaos = _saturation(start), _chaos(evidence.woken)
    if saturated and chaos:  # Steep units between flat ones: one fault, seen twice.
        saturated = replace(saturated, severity="error")
    share, bad_input = measures.leverage(evidence), _input_scale(start)
    if bad_input and share is not None and _starved_by_input(share, start):
        message = (
            f"{bad_input.message} That leaves the layers a leverage of only "
            f"{share:.2g} on the differences between examples."
        )
        return [replace(bad_input, severity="error", message=message)]
    faint = _vanishing(share, start)
    symptoms = [f for f in (saturated, _too_large(start), chaos, faint) if f]
    if not symptoms:
        lesser = bad_input or _forgetting(evidence.woken) or _merging(evidence)
        return [lesser] if lesser else []
    worst = max(symptoms, key=lambda finding: finding.severity == "error")
    if bad_input and worst is not faint and _inflated_by_input(worst, start):
        message = f"{bad_input.message} {worst.message}"
        return [replace(bad_input, severity=worst.severity, message=message)]
    return [worst, *filter(None, [bad_input])]


def _input_scale(run: Pass) -> Finding | None:
    # What the first weight receives, since a model may standardize for itself.
    first = next(iter(run.products), None)
    if first is None or first.source is None:
        return None
    rms, variation = first.source
    variation = variation or rms
    if rms > ORDINARY or variation < rms / ORDINARY:
        measured = rms if rms > ORDINARY else variation
    elif variation * first.fan_in**0.5 < 0.5 and variation < 0.5 / ORDINARY:
        measured = variation  # The first test spares one-hot rows.
    else:
        return None
    message = f"The input has rms {rms:.2g} and varies by {variation:.2g}."
    fix = "subtract the training set's mean and divide by its standard deviation."
    return Finding(
        "input-scale", "warning", first.module, message, measured, 1, fix, "layer-scale"
    )


def _starved_by_input(share: float, run: Pass) -> bool:
    """Say whether leverage is low, and would not be if the input were standardized."""
    source = run.products[0].source
    usable = (source.variation or source.rms) / max(1.0, source.rms) if source else 1
    mended = usable < 1 / ORDINARY and share > LEVERAGE.error * usable
    return share < LEVERAGE_OF_DATA and mended


def _inflated_by_input(symptom: Finding, run: Pass) -> bool:
    """Say whether the symptom would be mild if the input were standardized."""
    source, last = run.products[0].source, run.products[-1].source
    if source is None or last is None or source.rms <= ORDINARY:
        return False
    carried = ORDINARY > last.rms / source.rms > 1 / source.rms
    return carried or symptom.kind == "saturation"


def _vanishing(share: float | None, start: Pass) -> Finding | None:
    if share is None or share >= LEVERAGE.warning:
        return None
    products = start.products
    entering = products[0].source.rms if products[0].source else products[0].size.rms
    # The call from which the variation is small and never recovers.
    first = products[-1]
    for call in reversed(products):
        if call.spread > entering / ORDINARY:
            break
        first = call
    head = products[-1].source or products[-1].size
    left = head.rms if head.variation is None else head.variation
    message = (
        f"No layer can move the examples' outputs apart: leverage is {share:.2g}. "
        f"The last layer's input has rms {head.rms:.2g} and varies by {left:.2g}, "
        f"after a typical factor of {measures.growth_per_layer(start):.2g} per layer."
    )
    fix, chapter = REDRAW, "kaiming"
    if sum(call.operation == "sigmoid" for call in start.calls) > 1:
        fix, chapter = "replace the hidden sigmoids with tanh or ReLU.", "xavier"
    elif head.rms > ORDINARY * left:  # Biases are holding the size up.
        chapter = "pytorch-defaults"
    severity = severity_of(share < LEVERAGE.error)
    return Finding("vanishing", severity, first.module, message, share, 1, fix, chapter)


def _too_large(run: Pass) -> Finding | None:
    """Blame a large output on the last layer, or on a signal that grew before it."""
    heads = [head for head in run.heads if head.gradient is not None]
    if not heads:
        return None
    head = max(heads, key=lambda call: call.size.rms)
    signal = max((h.source.rms for h in heads if h.source), default=0.0)
    # A final softmax or sigmoid hides the size of what it was given.
    squashed = any(call.saturated > SATURATION.warning for call in run.calls[-1:])
    peak = max(run.peak, 2 * head.spread * squashed)
    # Only what layers take in and give out: another tensor may be an additive mask.
    layers = [call for call in run.calls if call.fan_in or "norm" in call.operation]
    largest = max(size.rms for c in layers for size in (c.size, c.source) if size)
    # Under a squared error the gradient grows with the output, so less is too much.
    overshoots = min(peak, head.spread) > ORDINARY and measures.squared_error(run, head)
    fatal = overshoots or peak > OUTPUT_PEAK.error or signal > SIGNAL.error
    loud = overshoots or peak > OUTPUT_PEAK.warning
    if (
        signal > SIGNAL.warning
        or (signal > ORDINARY and loud)
        or (largest > SIGNAL.error and not loud)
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
    weight = head.weights[0]
    fix, chapter = f"divide {weight} by {peak:.2g}.", "heads-and-adapters"
    if any(call.fan_in == 1 and weight in call.weights for call in run.calls):
        std = head.fan_in**-0.5
        fix = f"draw the tied {weight} with the head's std, {std:.2g} or less."
        chapter = "transformers"
    severity = severity_of(fatal)
    return Finding(
        "output-scale", severity, head.module, message, peak, 1, fix, chapter
    )


def _chaos(run: Pass) -> Finding | None:
    gains = measures.amplifications(run)
    steep = [call for call, gain in gains if gain > AMPLIFICATION.warning]
    if not steep:
        return None
    worst = max(gain for _, gain in gains)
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
    # With skip connections, training damps the branches: ResNet-50 starts this way.
    excused = measures.has_shortcuts(run) or measures.starved_batch_norm(run)
    # A steep first layer only picks high frequencies, as a sine network means it to.
    later = [g for call, g in gains if call.steps or call not in run.products[:1]]
    fatal = max(later, default=0.0) > AMPLIFICATION.error and not excused
    severity = severity_of(fatal)
    module = steep[-1].module  # The first that the backward pass meets.
    return Finding("exploding", severity, module, message, worst, 1, fix, chapter)


def _saturation(run: Pass) -> Finding | None:
    def limits(call: Call) -> Limits:
        return GATE_SATURATION if call.operation in GATES else SATURATION

    flat = [call for call in run.calls if call.saturated > limits(call).warning]
    if not flat:
        return None
    # A gate that its bias holds open or shut is flat by design, and does not vary.
    stuck = [
        call
        for call in flat
        if call.saturated > limits(call).error and call.spread > call.size.rms / 4
    ]
    first = flat[0]
    message = (
        f"{first.saturated:.0%} of the outputs of {first.operation} lie where it is "
        f"flat ({count(len(flat), 'call')} affected)."
    )
    fix = "draw the weights that feed it with variance 1 / fan_in."
    chapter = GATES.get(first.operation, "layer-scale")
    # One attention or recurrent call stands for many: it acts at every position.
    mixers = [c for c in run.calls[:-1] if c.operation in GATES and len(c.shape) > 2]
    most = len(mixers) <= 2 and any(call in mixers for call in stuck)
    severity = severity_of(len(stuck) > 1 or most)
    return Finding(
        "saturation", severity, first.module, message, first.saturated, 0, fix, chapter
    )


def _merging(evidence: Evidence) -> Finding | None:
    """Warn of a deep stack that draws the examples together at a steady size."""
    run = evidence.start
    if (
        measures.depth(run) <= DEEP
        or measures.has_shortcuts(run)
        or not evidence.varied
    ):
        return None
    shares = [
        (call, call.source.variation / call.source.rms)
        for call in run.products
        if call.source and call.source.variation
    ]
    if not shares or (left := shares[-1][1]) > 0.5 * shares[0][1]:
        return None
    first = next(call for call, share in shares if share <= 0.5 * shares[0][1])
    message = (
        f"After {measures.depth(run)} layers with no shortcut, only {left:.2g} of the "
        "signal varies across examples. Stacks this deep train slowly, if at all."
    )
    fix, chapter = "add skip connections, or use fewer layers.", "residual-networks"
    return Finding("vanishing", "warning", first.module, message, left, 1, fix, chapter)


def _forgetting(run: Pass) -> Finding | None:
    """Warn of early steps that get no gradient. Only the task can say if it matters."""
    histories = [(call, call.steps) for call in run.calls if call.steps]
    reuses = defaultdict(list)
    for call in run.products:
        if call.gradient is not None:
            reuses[call.weights].append(call)
    histories += [(c[0], [k.gradient or 0.0 for k in c]) for c in reuses.values()]
    for call, steps in histories:
        largest = max(steps)
        lost = next((i for i, g in enumerate(steps) if g >= NEGLIGIBLE * largest), 0)
        # Exact zeros up to an ordinary gradient are padding, not decay.
        if lost and any(steps[:lost]):
            ratio = steps[0] / largest
            message = (
                f"The first {lost} of {len(steps)} steps get almost no gradient (the "
                f"first gets {ratio:.2g} of the largest). A task that depends on them "
                "will not be learned."
            )
            fix = "raise the total forget bias to about the log of the length."
            if not call.operation.startswith(("lstm", "gru")):
                fix = "draw the recurrent weights with orthogonal_."
            chapter = "recurrent-networks"
            return Finding(
                "vanishing", "warning", call.module, message, ratio, 1, fix, chapter
            )
    return None
