"""Signals that fade with depth or with time."""

from collections import defaultdict
from statistics import median

from initlab.diagnosis import measures
from initlab.diagnosis.evidence import Evidence, Pass
from initlab.diagnosis.report import Finding, severity_of
from initlab.diagnosis.thresholds import (
    DEEP,
    LEVERAGE,
    NEGLIGIBLE,
    ORDINARY,
)

REDRAW = (
    "draw each weight with variance gain^2 / fan_in (kaiming_normal_ for ReLU) and "
    "zero the biases, or call initlab.calibrate_."
)


def vanishing(share: float | None, start: Pass) -> Finding | None:
    """Report a low leverage, at the call from which the variation stays small."""
    if share is None or share >= LEVERAGE.warning:
        return None
    products = start.products
    entering = products[0].source.rms if products[0].source else 1.0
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


def merging(evidence: Evidence) -> Finding | None:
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
    if not shares:
        return None
    # Not the last alone, because pooling lowers the share for a harmless reason.
    left = median(share for _, share in shares[3 * len(shares) // 4 :])
    if left > 0.5 * shares[0][1]:
        return None
    first = next(call for call, share in shares if share <= 0.5 * shares[0][1])
    message = (
        f"After {measures.depth(run)} layers with no shortcut, only {left:.2g} of the "
        "signal varies across examples. Stacks this deep train slowly, if at all."
    )
    fix, chapter = "add skip connections, or use fewer layers.", "residual-networks"
    return Finding("vanishing", "warning", first.module, message, left, 1, fix, chapter)


def forgetting(run: Pass) -> Finding | None:
    """Warn of early steps that get no gradient. Only the task can say if it matters."""
    histories = [(call, call.steps) for call in run.calls if call.steps]
    reuses = defaultdict(list)
    for call in run.products:
        if call.gradient is not None and call.source:  # A table has no memory.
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
