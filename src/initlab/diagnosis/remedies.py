"""Find the step that makes a signal large, when it is not a weight matrix."""

import math
from itertools import pairwise
from typing import NamedTuple

from initlab.diagnosis.evidence import Evidence
from initlab.diagnosis.report import place
from initlab.diagnosis.thresholds import JUMP, ORDINARY
from initlab.tracing import Call, measurable, size_of
from initlab.tracing.calls import ACTIVATIONS, CENTRING, RECURRENT

REDRAW = (
    "draw each untrained weight with mean zero and variance gain^2 / fan_in "
    "(kaiming_normal_ for ReLU), and zero its bias; keep any deliberate zeros. If the "
    "gain is unknown, then freeze what is trained and call initlab.calibrate_."
)
ORTHOGONAL = "draw the recurrent weights with orthogonal_, at gain 1."


class Remedy(NamedTuple):
    """Where a fault shows, what to change, and the chapter that says why."""

    module: str
    fix: str
    chapter: str


def entry_size(name: str, evidence: Evidence) -> float:
    """Return the root mean square of a parameter's entries."""
    return evidence.norms[name] / math.sqrt(evidence.parameters[name].numel() or 1)


def large_bias(call: Call, evidence: Evidence) -> str | None:
    """Name a product's bias, if it supplies most of the result."""
    biases = (n for n in call.weights[1:] if evidence.parameters[n].dim() == 1)
    large = (n for n in biases if entry_size(n, evidence) > call.size.rms / 2)
    return next(large, None) if call.fan_in else None


def for_the_jump(evidence: Evidence, until: Call) -> Remedy | None:
    """Mend the largest rise of the signal up to a call, unless a matrix adds to it."""
    run = evidence.start
    # Not a module's result, which may be anything, such as an additive mask.
    calls = [c for c in run.calls if c.weights or c.operation in ACTIVATIONS]
    # A gate's bias and a head's may be large on purpose, and feed no other layer.
    aside = {a for a, b in pairwise(calls) if b.operation == "sigmoid"} | {*run.heads}
    earlier = {*run.calls[: run.calls.index(until) + 1]}
    largest, found = JUMP, None
    highest, previous = 1.0, None
    for call in (call for call in calls if call in earlier):
        if entering := call.source if call.weights else call.size:
            rise = entering.rms / highest
            if previous and rise > largest and not is_raw(entering.rms, evidence):
                largest, found = rise, _between(previous, call, rise)
            highest = max(highest, entering.rms)
        if _undoes_the_rise(call):
            largest, found = JUMP, None
        if _amplifies(call) and not large_bias(call, evidence):
            return None
        rise = call.size.rms / highest
        if rise > largest and not (call in aside and large_bias(call, evidence)):
            largest, found = rise, _within(call, evidence)
        highest, previous = max(highest, call.size.rms), call
    return found


def is_raw(rms: float, evidence: Evidence) -> bool:
    """Say whether a large signal has about the size of a large argument."""
    sizes = (size_of(tensor).rms for tensor in evidence.inputs if measurable(tensor))
    return any(0.1 < size / rms < 10 for size in sizes if size > ORDINARY)


def _undoes_the_rise(call: Call) -> bool:
    """Say whether a call normalizes a signal that no large constant has drowned."""
    if call.source is None or not call.operation.endswith("norm"):
        return False
    rms, variation = call.source
    return call.operation in CENTRING or ORDINARY * (variation or rms) > rms


def _amplifies(call: Call) -> bool:
    matrix = call.fan_in > 1 and call.operation not in RECURRENT
    entering = call.source.rms if call.source else 1.0
    return matrix and call.size.rms > JUMP * max(1.0, entering)


def _between(before: Call, after: Call, rise: float) -> Remedy:
    if before.fan_in and before.source is None:  # A table.
        fix = (
            f"divide {before.weights[0]} by {rise:.2g}, to offset the factor after it."
        )
        return Remedy(before.module, fix, "transformers")
    fix = (
        f"divide by {rise:.2g} the sum or factor after {place(before.module)}, and any "
        "like it: a sum over many terms should be their mean."
    )
    return Remedy(after.module, fix, "layer-scale")


def _within(call: Call, evidence: Evidence) -> Remedy | None:
    if call.operation in RECURRENT:
        return Remedy(call.module, ORTHOGONAL, "recurrent-networks")
    if bias := large_bias(call, evidence):
        fix = f"start {bias}, and any other large hidden bias, at zero."
        return Remedy(call.module, fix, "pytorch-defaults")
    name = max(call.weights, key=lambda name: entry_size(name, evidence))
    if call.fan_in > 1 or (size := entry_size(name, evidence)) < JUMP:
        return None
    fix = f"divide {name} by {size:.2g}, and likewise any other as large."
    return Remedy(call.module, fix, "pytorch-defaults")
