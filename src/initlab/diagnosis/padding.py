"""Steep gradients that fall only on rows of zeros, such as padding.

A normalization divides such a row by its epsilon. The weights before it never feel
that gradient, since their input there is zero. A bias that starts at zero does.
"""

from initlab.diagnosis import measures
from initlab.diagnosis.evidence import Evidence
from initlab.diagnosis.remedies import entry_size
from initlab.diagnosis.report import Finding, severity_of
from initlab.diagnosis.thresholds import AMPLIFICATION, FLOOD, ORDINARY
from initlab.tracing import Call


def spares_the_weights(evidence: Evidence) -> bool:
    """Say whether the steepest gradient at a layer's result misses every weight."""
    start = evidence.start
    at_end = measures.sensitivity_at_end(start)
    steepest = max(map(measures.sensitivity, start.products))
    felt = max(_felt(call, evidence) for call in start.products)
    return ORDINARY * felt < steepest and felt < AMPLIFICATION.warning * at_end


def _felt(call: Call, evidence: Evidence) -> float:
    """Measure a call's sensitivity at its weight, if that is trained and not zero."""
    gradients, norms = evidence.start.gradients, evidence.norms
    matrices = evidence.matrices(call)
    if not matrices or not all(gradients.get(n) and norms[n] for n in matrices):
        return measures.sensitivity(call)
    return max((gradients[n] or 0.0) * entry_size(n, evidence) for n in matrices)


def flooded_bias(evidence: Evidence) -> Finding | None:
    """Find a zero parameter that is added to those rows, and so gets their gradient."""
    start = evidence.start
    at_end = measures.sensitivity_at_end(start)
    floods = [
        ((start.gradients.get(name) or 0.0) * call.spread / at_end, name, call)
        for call in start.calls
        for name in call.weights
        if evidence.norms[name] == 0
    ]
    floods = [entry for entry in floods if entry[0] > FLOOD.warning]
    if not floods:
        return None
    flood, name, call = max(floods, key=lambda entry: entry[0])
    message = (
        f"Rows of zeros, such as padding, enter a normalization, which divides them by "
        f"its epsilon. That gives {name} a gradient {flood:.2g} times too large."
    )
    # A loss may yet ignore the padded positions, if the output keeps them apart.
    maskable = start.growth is None and any(
        len(o.shape) > 2 and o.shape[:2] == call.shape[:2] for o in start.outputs
    )
    if maskable:
        message += " A loss that ignores those rows avoids it: pass loss= to check."
    fix = f"mask those rows after the normalization, or start {name} at random."
    severity = severity_of(flood > FLOOD.error and not maskable)
    return Finding(
        "exploding", severity, call.module, message, flood, 1, fix, "zero-init"
    )
