"""Faults of scale. They show in many places at once, so one cause is picked."""

from dataclasses import replace

from initlab.diagnosis import fading, growing, measures, memory, padding
from initlab.diagnosis.evidence import Evidence, Pass
from initlab.diagnosis.report import Finding
from initlab.diagnosis.thresholds import (
    LEVERAGE,
    LEVERAGE_OF_DATA,
    ORDINARY,
)
from initlab.tracing import Call, measurable, size_of


def scale_findings(evidence: Evidence) -> list[Finding]:
    """Return the cause that explains the worst symptom, and any lesser second cause."""
    start = evidence.start
    if not start.products:
        return [*filter(None, [growing.saturation(start)])]
    saturated, chaos = growing.saturation(start), growing.chaos(evidence.woken)
    if chaos and padding.spares_the_weights(evidence):
        chaos = padding.flooded_bias(evidence)
    elif saturated and chaos:  # Steep units between flat ones: one fault, seen twice.
        saturated = replace(saturated, severity="error")
    share, entry = measures.leverage(evidence), _entry(evidence)
    bad_input = _input_scale(entry)
    if bad_input and share is not None and _starved_by_input(share, entry):
        message = (
            f"{bad_input.message} That leaves the layers a leverage of only "
            f"{share:.2g} on the differences between examples."
        )
        return [replace(bad_input, severity="error", message=message)]
    faint = fading.vanishing(share, start)
    symptoms = [f for f in (saturated, growing.too_large(start), chaos, faint) if f]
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
    for call in evidence.start.calls:
        if call.fan_in and call.source and call.source.rms > ORDINARY:
            sizes = (size_of(t).rms for t in evidence.inputs if measurable(t))
            raw = any(
                0.1 < size / call.source.rms < 10 for size in sizes if size > ORDINARY
            )
            return call if raw else products[0]
        if call.weights and call.size.rms > ORDINARY:
            break  # From here on, the weights may be to blame.
    return products[0]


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
    fix = "subtract the training set's mean and divide by its standard deviation."
    return Finding(
        "input-scale", "warning", first.module, message, measured, 1, fix, "layer-scale"
    )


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
