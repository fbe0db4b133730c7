"""From evidence to a report: which findings stand, and what could not be seen."""

import math
from dataclasses import replace
from itertools import pairwise

from torch import Tensor

from initlab.diagnosis import measures, thresholds, twins
from initlab.diagnosis.dead import awaiting_input, no_gradient
from initlab.diagnosis.evidence import Evidence, Pass
from initlab.diagnosis.finite import non_finite
from initlab.diagnosis.report import (
    Finding,
    Layer,
    Report,
    count,
    place,
    severity_of,
    some,
)
from initlab.diagnosis.scale import scale_findings
from initlab.tracing import Call, measurable, norm
from initlab.tracing.calls import RECURRENT


def judge(evidence: Evidence) -> Report:
    """Weigh the evidence."""
    findings = sorted(_findings(evidence), key=lambda f: f.severity != "error")
    layers = tuple(_layer(call, evidence) for call in evidence.start.calls)
    return Report(tuple(findings), layers, tuple(_unseen(evidence)))


def _findings(evidence: Evidence) -> list[Finding]:
    # Either of these makes every other measurement meaningless.
    if blocker := non_finite(evidence) or _uninformative_batch(evidence):
        return [blocker]
    dead, clones = no_gradient(evidence), twins.symmetric(evidence)
    scale = scale_findings(evidence)
    if dead and clones and twins.cancelled(evidence):
        severity = severity_of(_is_error([dead, clones]))
        message = f"{clones.message} {dead.message}"
        dead, clones = None, replace(clones, severity=severity, message=message)
    if clones and clones.severity == "error":
        # Clones add up in step, which throws off the scale as well.
        scale = [f for f in scale if f.kind == "input-scale" and f.severity != "error"]
    if dead and dead.severity == "error" and _blocked_by_saturation(evidence):
        scale = [
            replace(f, severity="error") if f.kind == "saturation" else f for f in scale
        ]
    if dead and (
        _underflowed(evidence)
        or _is_error(scale, "saturation")
        or _loss_is_still(evidence.woken)
    ):
        dead = None
    if dead and dead.severity == "error":
        scale = [f for f in scale if f.kind != "vanishing" and f.fix != dead.fix]
    copies = twins.copied_layers(evidence)
    findings = [f for f in (dead, clones, *scale, copies) if f is not None]
    if not _is_error(findings) and (gap := _missing_evidence(evidence)):
        findings.append(gap)
    return findings


def _is_error(findings: list[Finding], kind: str | None = None) -> bool:
    return any(f.severity == "error" and kind in (None, f.kind) for f in findings)


def _blocked_by_saturation(evidence: Evidence) -> bool:
    return any(
        call.saturated == 1 and call.gradient and before.gradient == 0
        for before, call in pairwise(evidence.woken.calls)
    )


def _underflowed(evidence: Evidence) -> bool:
    """Say whether the signal or the gradient faded to zero, rather than dropped."""
    share = measures.leverage(evidence)
    products = evidence.start.products
    sizes = [c.size.rms for c in products] + [c.gradient or 0.0 for c in products]
    return share is not None and share < 1e-4 and any(0 < s < 1e-6 for s in sizes)


def _loss_is_still(run: Pass) -> bool:
    """Say whether the loss has no slope at outputs that are neither zero nor huge."""
    read = [output for output in run.outputs if output.gradient is not None]
    ordinary = all(0 < o.spread and o.size.rms < thresholds.ORDINARY for o in read)
    moving = any(output.gradient for output in read) or any(run.gradients.values())
    return bool(read) and ordinary and not moving


def _no_evidence(message: str, fix: str) -> Finding:
    return Finding("no-evidence", "error", "", message, 0, 1, fix, "diagnosing")


def _uninformative_batch(evidence: Evidence) -> Finding | None:
    if evidence.varied:
        return None
    if all(map(_repeated_or_zero, evidence.inputs[:1])):
        message = "The examples are all the same or all zero, so they show nothing."
        return _no_evidence(message, "pass a batch of real, different examples.")
    return None


def _repeated_or_zero(batch: Tensor) -> bool:
    repeated = batch.dim() > 0 and len(batch) > 1
    return repeated or (measurable(batch) and norm(batch) == 0)


def _missing_evidence(evidence: Evidence) -> Finding | None:
    gradients = evidence.woken.gradients
    if not gradients:
        fix = "call requires_grad_() on the part that is to be trained."
        return _no_evidence("The model has no trainable parameter.", fix)
    if _loss_is_still(evidence.woken):
        return _no_evidence(
            "The loss has no gradient at the model's output.",
            "pass a loss that is neither met already nor flat. If it calls a trainable "
            "layer, make that a part of the model.",
        )
    if not any(gradients.values()):
        message = "No trainable parameter gets a gradient from the output."
        fix = "remove the detach, no_grad or flat function that comes before the loss."
        return Finding("no-gradient", "error", "", message, 0, 1, fix, "pitfalls")
    if measures.loss_is_flat(evidence.start):
        message = "The loss hardly depends on the layers: their gradient is rounding."
        return _no_evidence(
            message, "pass the real loss; a normalized sum is constant."
        )
    if not any(call.weights and call.gradient for call in evidence.woken.calls):
        message = "No use of a weight could be watched."
        return _no_evidence(
            message, "pass the plain module, outside any script or torch.func call."
        )
    return None


def _layer(call: Call, evidence: Evidence) -> Layer:
    gradient = call.gradient and call.gradient / math.sqrt(call.shape.numel())
    if gradient and call in evidence.start.hidden:
        gradient = 0.0  # As the first step of training finds it.
    variation = call.size.variation if evidence.varied else None
    return Layer(call.module, call.operation, call.size.rms, variation, gradient)


def _unseen(evidence: Evidence) -> list[str]:
    start, notes = evidence.start, []
    if idle := [name for name, g in evidence.woken.gradients.items() if g is None]:
        notes.append(
            f"{count(len(idle), 'trainable parameter')} took no part in this "
            f"backward pass: {some(idle)}."
        )
    if unfed := awaiting_input(evidence):
        notes.append(f"the effect of {some(unfed)}, given only zeros in this batch.")
    if start.unmeasured:
        names = [place(name) for name in sorted(start.unmeasured)]
        notes.append(f"the inside of {some(names)}, whose values cannot be read.")
    watched = {name for call in start.calls for name in call.weights}
    moving = (name for name, g in start.gradients.items() if g and name not in watched)
    if unwatched := [name for name in moving if evidence.parameters[name].dim() > 1]:
        notes.append(f"how the model uses {some(unwatched)}.")
    if not start.products:
        notes.append("any weight matrix acting on the data, so scale was not judged.")
    if not evidence.varied:
        notes.append("variation across examples, which takes two different ones.")
    if measures.starved_batch_norm(start):
        notes.append("true batch statistics: a BatchNorm had under 8 values a channel.")
    if (depth := measures.depth(start)) > thresholds.DEEP:
        notes.append(
            f"whether {depth} layers with no shortcut stay stable in training."
        )
    if start.noisy:
        notes.append("the noise of dropout or sampling, which was left out.")
    if any(call.operation in RECURRENT for call in start.calls):
        notes.append("each step inside fused recurrent layers.")
    if evidence.steps or start.hidden:
        notes.append(
            "some gradients, which are zero at the start and were judged after "
            "a trial move of the other weights."
        )
    return notes
