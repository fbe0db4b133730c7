"""Faults of scale. They show in many places at once, so one cause is picked."""

from dataclasses import replace

from initlab.diagnosis import fading, growing, large, measures, memory, padding, targets
from initlab.diagnosis.bottleneck import summing_layer
from initlab.diagnosis.evidence import Evidence, Pass
from initlab.diagnosis.remedies import STANDARDIZE, for_the_largest, is_raw
from initlab.diagnosis.report import Finding, severity_of, some
from initlab.diagnosis.thresholds import (
    LEVERAGE,
    LEVERAGE_OF_DATA,
    ORDINARY,
    TYPICAL_FEATURE,
)
from initlab.tracing import Call
from initlab.tracing.recorder import LARGE_DATA


def scale_findings(evidence: Evidence) -> list[Finding]:
    """Return the cause that explains the worst symptom, and any lesser second cause."""
    # The targets owe nothing to the signal, so theirs is always a cause of its own.
    return [*_of_the_signal(evidence), *filter(None, [targets.too_far(evidence)])]


def _of_the_signal(evidence: Evidence) -> list[Finding]:
    start = evidence.start
    if not start.products:
        return [*filter(None, [growing.saturation(evidence)])]
    saturated, chaos = growing.saturation(evidence), growing.chaos(evidence.woken)
    if chaos and padding.spares_the_weights(evidence):
        chaos = padding.flooded_bias(evidence)
    elif saturated and chaos:  # Steep units between flat ones: one fault, seen twice.
        saturated = replace(saturated, severity="error")
    share, entry = measures.leverage(evidence), _entry(evidence)
    bad_input = _uneven_input(entry) or _input_scale(entry)
    bad_input = bad_input and _from_its_source(bad_input, entry, evidence)
    if bad_input and bad_input.severity == "error":
        return [bad_input]
    if bad_input and share is not None and _starved_by_input(share, entry):
        message = (
            f"{bad_input.message} That leaves the layers a leverage of only "
            f"{share:.2g} on the differences between examples."
        )
        return [replace(bad_input, severity="error", message=message)]
    faint = (
        fading.zero_gains(share, evidence)
        or fading.vanishing(share, evidence)
        or fading.vanishing_output(evidence)
    )
    loud, summed = large.too_large(evidence), summing_layer(evidence)
    symptoms = [f for f in (saturated, loud, chaos, faint, summed) if f]
    symptoms += filter(None, [memory.out_of_reach(evidence.woken)])
    if not symptoms:
        lesser = (
            bad_input
            or memory.forgetting(evidence.woken)
            or fading.merging(evidence)
            or fading.stacked_zeros(evidence)
        )
        return [lesser] if lesser else []
    worst = max(symptoms, key=lambda finding: finding.severity == "error")
    if (
        bad_input
        and worst.kind != "vanishing"
        and _inflated_by_input(worst, entry, start)
    ):
        message = f"{bad_input.message} {worst.message}"
        return [replace(bad_input, severity=worst.severity, message=message)]
    return [worst, *filter(None, [bad_input])]


def _entry(evidence: Evidence) -> Call:
    """Return the layer that a raw argument reaches first, or else the first of all."""
    products = evidence.start.products
    # Not a layer that reads a first hidden state of zeros.
    first = next((c for c in products if not c.source or c.source.rms), products[0])
    for call in evidence.start.calls:
        if call.fan_in and call.source and call.source.rms > ORDINARY:
            return call if is_raw(call.source.rms, evidence) else first
        if call.weights and call.size.rms > ORDINARY:
            break  # From here on, the weights may be to blame.
    return first


def _input_scale(first: Call) -> Finding | None:
    # What the weight receives, since a model may standardize for itself.
    if first.source is None:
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
    fix = STANDARDIZE
    return Finding(
        "input-scale", "warning", first.module, message, measured, 1, fix, "layer-scale"
    )


def _uneven_input(first: Call) -> Finding | None:
    """Find a few large features, which limit the rate at which the rest are learned."""
    if first.typical is None or first.source is None:
        return None
    rms, variation = first.source.rms, first.source.variation or 0.0
    share = first.typical / (variation if first.centred else rms)
    only_offset = first.typical > variation / 2 or variation < rms / ORDINARY < 1
    # Small data have been prepared, and may be uneven on purpose: the limits halve.
    warning = TYPICAL_FEATURE.warning / (1 if variation > LARGE_DATA else 2)
    error = TYPICAL_FEATURE.error / (1 if rms > ORDINARY else 2)
    if share >= warning or only_offset:
        return None
    message = (
        f"A few features drown the rest: the input has rms {rms:.2g}, and a typical "
        f"feature varies by {first.typical:.2g}."
    )
    fix, severity = STANDARDIZE, severity_of(share < error)
    return Finding(
        "input-scale", severity, first.module, message, share, 1, fix, "layer-scale"
    )


def _from_its_source(finding: Finding, entry: Call, evidence: Evidence) -> Finding:
    """Do not blame a standardized batch for what parameters have since made of it."""
    calls = evidence.start.calls
    steps = [call for call in calls[: calls.index(entry)] if call.weights]
    data = steps[0].source if steps else None
    # Of several arguments, those steps may have read another.
    if data is None or len(evidence.inputs) > 1:
        return finding
    if not 1 / 2 < (data.variation or 0.0) <= data.rms < 2:
        return finding
    if largest := for_the_largest(steps, evidence):
        return replace(finding, fix=largest.fix)
    names = some(call.weights[0] for call in steps)
    fix = f"set {names} so that each feature varies by about one, as the batch does."
    return replace(finding, fix=fix)


def _starved_by_input(share: float, entry: Call) -> bool:
    """Say whether leverage is low, and would not be if the input were standardized."""
    source = entry.source
    usable = (source.variation or source.rms) / max(1.0, source.rms) if source else 1
    mended = usable < 1 / ORDINARY and share > LEVERAGE.error * usable
    return share < LEVERAGE_OF_DATA and mended


def _inflated_by_input(symptom: Finding, entry: Call, run: Pass) -> bool:
    """Say whether the symptom would be mild if the input were standardized."""
    source, last = entry.source, run.products[-1].source
    if source is None or last is None or source.rms <= ORDINARY:
        return False
    carried = ORDINARY > last.rms / source.rms > 1 / source.rms
    starts_there = symptom.module == entry.module and entry.size.rms < 3 * source.rms
    return carried or starts_there or symptom.kind == "saturation"
