"""Outputs that are too large, and what made them so."""

import math
from itertools import islice, pairwise

from torch import Tensor

from initlab.diagnosis import measures, outputs
from initlab.diagnosis.evidence import Evidence, Pass
from initlab.diagnosis.remedies import Remedy, for_every_layer, for_the_jump
from initlab.diagnosis.report import Finding, severity_of
from initlab.diagnosis.thresholds import (
    JUMP,
    MINOR_SHARE,
    ORDINARY,
    OUTPUT_PEAK,
    SATURATION,
    SIGNAL,
)
from initlab.tracing import Call, measurable, size_of


def too_large(evidence: Evidence) -> Finding | None:
    """Blame a large output on the last layer, or on a signal that grew before it."""
    run = evidence.start
    heads = [head for head in run.heads if head.gradient is not None]
    if not heads or _plainly_ordinary(run):
        return None
    signal = max((h.source.rms for h in heads if h.source), default=0.0)
    # A final softmax or sigmoid hides the size of what it was given.
    ends = [after for call, after in pairwise(run.calls) if run.depths.get(call) == 0]
    squashed = any(c.saturated > SATURATION.warning for c in ends + run.calls[-1:])
    output = max(run.outputs or heads, key=lambda call: call.spread)
    # A result much larger than any output has been normalized on the way.
    bare = [h for h in heads if squashed or h.spread <= 2 * output.spread]
    head = max(bare or heads, key=lambda call: call.size.rms)
    peak = max([*_telling_peaks(run, heads), 2 * head.spread * squashed])
    # Only what layers take in and give out: another tensor may be an additive mask.
    layers = [call for call in run.calls if call.fan_in or "norm" in call.operation]
    largest = max(size.rms for c in layers for size in (c.size, c.source) if size)
    squared = measures.squared_error(run, head)
    if run.growth is None:
        excused = _bypasses_the_weights(output, heads)
        unsure = _may_restore_the_input(output, heads, evidence.inputs)
    else:
        summed = not squared and _sums_ordinary_terms(output, heads)
        excused, unsure = summed or measures.size_is_earned(run), False
    mistaken = squashed or not excused
    # Under a squared error the gradient grows with the output, so less is too much.
    varies = head.spread if squashed else min(output.spread, head.spread)
    overshoots = mistaken and varies > ORDINARY and squared
    peak = max(peak, varies) if overshoots else peak
    loud = overshoots or (mistaken and peak > OUTPUT_PEAK.warning)
    fatal = overshoots or (loud and peak > OUTPUT_PEAK.error and not unsure)
    severity = severity_of(fatal or signal > SIGNAL.error)
    # Otherwise it is the data that are large, and a normalization has dealt with them.
    grew = any(call.size.rms > ORDINARY for call in layers)
    if (
        signal > SIGNAL.warning
        or (signal > ORDINARY and loud)
        or (largest > SIGNAL.error and grew and not loud)
    ):
        first = next((c for c in run.calls if c.size.rms > ORDINARY), head)
        offset = head.size.rms > SIGNAL.error and max(signal, head.spread) < ORDINARY
        if first is head and offset and not loud:
            return None if excused or run.errors else _large_bias(head)
        message = (
            f"The signal in the layers grows to rms {largest:.2g}, and the last scores "
            f"reach {peak:.2g}."
        )
        module, fix, chapter = for_the_jump(evidence, first) or _for_growth(
            first, evidence
        )
        return Finding("exploding", severity, module, message, largest, 1, fix, chapter)
    if not loud:
        return None
    message = (
        f"An example's largest output is typically {peak:.2g} from the mean, so the "
        "first steps go to undoing confident mistakes."
    )
    if run.growth is None:
        message += " They may be right, as in a trained model: pass loss= to check."
    module, fix, chapter = _for_output(heads, head, output, peak, run)
    return Finding("output-scale", severity, module, message, peak, 1, fix, chapter)


def _telling_peaks(run: Pass, heads: list[Call]) -> list[float]:
    """Measure the outputs, but not those that are large only by units or a mask."""
    peaks = [outputs.peak(tensor, run.masks) for tensor in run.scores]
    if run.growth is None or max(head.spread for head in heads) > ORDINARY / 2:
        return peaks
    shares = zip(peaks, run.growth.shares, strict=True)
    cost = sum(abs(share) for peak, share in shares if peak > OUTPUT_PEAK.warning)
    return [peak for peak in peaks if peak <= OUTPUT_PEAK.warning or cost > MINOR_SHARE]


def _for_growth(first: Call, evidence: Evidence) -> Remedy:
    """Mend a signal that grows layer by layer, and is first large at this call."""
    if not first.weights and measures.has_shortcuts(evidence.start):  # As a sum.
        fix = "start the last weight or gain of each residual branch at zero."
        return Remedy(first.module, fix, "residual-networks")
    return Remedy(first.module, for_every_layer(evidence), "kaiming")


def _plainly_ordinary(run: Pass) -> bool:
    """Say whether even the whole length of an example's outputs is unremarkable."""
    ends = [*run.outputs, *run.heads, run.products[-1]]
    lengths = (c.size.rms * math.sqrt(max([4, *c.shape[-1:]])) for c in ends)
    sizes = (size.rms for c in run.calls for size in (c.size, c.source) if size)
    return max(lengths) < ORDINARY and max(sizes) < SIGNAL.warning


def _large_bias(head: Call) -> Finding:
    size = head.size.rms
    message = f"Every output is near {size:.2g}. That is right only if the targets are."
    fix = f"start {head.weights[-1]} at the targets' mean, and pass loss= to check."
    module, chapter = head.module, "heads-and-adapters"
    return Finding("output-scale", "warning", module, message, size, 1, fix, chapter)


def _bypasses_the_weights(output: Call, heads: list[Call]) -> bool:
    """Say whether the last layers supply next to none of the output's variation."""
    supplied = max(map(measures.sensitivity, heads))
    return ORDINARY**2 * supplied < measures.sensitivity(output)


def _may_restore_the_input(
    output: Call, heads: list[Call], inputs: list[Tensor]
) -> bool:
    """Say whether the data's size may be put back at the end, as forecasters do."""
    ordinary = max(head.spread for head in heads) < min(ORDINARY, output.spread / 3)
    sizes = (size_of(tensor).rms for tensor in inputs if measurable(tensor))
    return ordinary and any(size > output.spread / 3 for size in sizes)


def _sums_ordinary_terms(output: Call, heads: list[Call]) -> bool:
    """Say whether an output is large only as a sum, such as a flow's log-density."""
    examples = output.shape.numel()
    if output.shape[:1] != (examples,) or examples == 1:
        return False
    limit = ORDINARY * (output.gradient or 0.0)
    # The root turns the effect of a whole result into that of one of its entries.
    return all(
        (terms := head.shape.numel() / examples) > 1
        and head.spread < ORDINARY
        and measures.sensitivity(head) / math.sqrt(terms) < limit
        for head in heads
    )


def _for_output(
    heads: list[Call], head: Call, output: Call, peak: float, run: Pass
) -> Remedy:
    """Mend whatever sets the output's size: a head, or something after it."""
    weight, chapter = _scale_of(head), "heads-and-adapters"
    # Of two towers, one may meet its temperature before the other has run.
    for call in run.calls[run.calls.index(heads[0]) + 1 :]:
        if _sets_the_size(call, output, run):
            gain = call.weights[0]
            fix = f"start {gain} so that its factor is {peak:.2g} times smaller."
            return Remedy(call.module, fix, chapter)
    if output.spread > ORDINARY * head.spread:
        fix = f"divide by {peak:.2g} the factor or sum that follows the last layer."
        # A factor or a sum would pass a relative change on as it is.
        if max(map(measures.sensitivity, heads)) > JUMP * measures.sensitivity(output):
            fix = f"start {weight} at zero, and any other whose result is an exponent."
    elif any(call.fan_in == 1 and weight in call.weights for call in run.calls):
        std = head.fan_in**-0.5
        fix = f"draw the tied {weight} with the head's std, {std:.2g} or less."
        chapter = "transformers"
    else:
        loud = {_scale_of(h): h.spread for h in heads if h.spread > ORDINARY}
        others = (f", and {w} by {k:.2g}" for w, k in loud.items() if w != weight)
        fix = f"divide {weight} by {peak:.2g}{''.join(islice(others, 3))}."
    return Remedy(head.module, fix, chapter)


def _scale_of(head: Call) -> str:
    """Name the parameter that sets a head's size: under weight norm, the length."""
    lengths = (n for n in head.weights if n.endswith(("weight_g", "weight.original0")))
    return next(lengths, head.weights[0])


def _sets_the_size(call: Call, output: Call, run: Pass) -> bool:
    """Say whether a call is a large temperature, or the normalization of the output."""
    if not call.fan_in and call.source and call.spread > ORDINARY * call.source.rms:
        return True
    same_size = math.isclose(call.size.rms, output.size.rms, rel_tol=1e-3)
    return same_size and call in run.normalizations
