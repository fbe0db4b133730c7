"""Faults of scale. They show in many places at once, so one cause is picked."""

from dataclasses import replace

from initlab.diagnosis import fading, growing, measures
from initlab.diagnosis.evidence import Evidence, Pass
from initlab.diagnosis.report import Finding
from initlab.diagnosis.thresholds import (
    LEVERAGE,
    LEVERAGE_OF_DATA,
    ORDINARY,
)


def scale_findings(evidence: Evidence) -> list[Finding]:
    """Return the cause that explains the worst symptom, and any lesser second cause."""
    start = evidence.start
    saturated, chaos = growing.saturation(start), growing.chaos(evidence.woken)
    if saturated and chaos:  # Steep units between flat ones: one fault, seen twice.
        saturated = replace(saturated, severity="error")
    share, bad_input = measures.leverage(evidence), _input_scale(start)
    if bad_input and share is not None and _starved_by_input(share, start):
        message = (
            f"{bad_input.message} That leaves the layers a leverage of only "
            f"{share:.2g} on the differences between examples."
        )
        return [replace(bad_input, severity="error", message=message)]
    faint = fading.vanishing(share, start)
    symptoms = [f for f in (saturated, growing.too_large(start), chaos, faint) if f]
    if not symptoms:
        lesser = (
            bad_input or fading.forgetting(evidence.woken) or fading.merging(evidence)
        )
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
