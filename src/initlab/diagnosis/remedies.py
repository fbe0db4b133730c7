"""Find the one step that makes a signal large, and the tensor behind it."""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from initlab.diagnosis.evidence import Evidence
from initlab.diagnosis.report import place, some
from initlab.diagnosis.thresholds import JUMP, ORDINARY
from initlab.tracing import Call, measurable, size_of
from initlab.tracing.calls import ACTIVATIONS, CENTRING, RECURRENT

_REDRAW = (
    "draw each untrained weight with mean zero and variance gain^2 / fan_in "
    "(kaiming_normal_ for ReLU), and zero its bias; keep any deliberate zeros. If the "
    "gain is unknown, or the model applies a factor of its own, then freeze what is "
    "trained and call initlab.calibrate_."
)
STANDARDIZE = (
    "standardize each feature or channel by its own mean and standard deviation over "
    "the training set."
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


def relative_size(name: str, call: Call, evidence: Evidence) -> float:
    """Return a parameter's size, over the root of 1 / fan_in if it is a matrix."""
    fan_in = call.fan_in if _is_matrix(name, call) else 1
    return entry_size(name, evidence) * math.sqrt(fan_in)


def _is_matrix(name: str, call: Call) -> bool:
    return call.direct and call.fan_in > 1 and name == call.weights[0]


def for_every_layer(evidence: Evidence) -> str:
    """Mend a signal that each layer changes a little."""
    layers = [call for call in evidence.start.products if call.fan_in > 1]
    # Drawing such parameters by the rule would leave out what the model does to them.
    gains = {
        call: call.spread / call.source.variation
        for call in layers
        if not call.direct and call.spread and call.source and call.source.variation
    }
    wrong = [call for call, gain in gains.items() if not 1 < gain < 2]
    if 2 * len(gains) <= len(layers) or not wrong:
        return _REDRAW
    call = max(wrong, key=lambda call: abs(math.log(gains[call])))
    names = some(evidence.matrices(call) or call.weights)
    return (
        f"rescale {names} until the weight that the model computes has variance "
        f"gain^2 / fan_in (2 / fan_in for ReLU), not {gains[call] ** 2:.2g} / fan_in. "
        "Do so in each untrained layer, and zero its bias. If that weight is "
        "normalized, multiply it by a constant instead."
    )


def for_matrix(call: Call) -> Remedy:
    """Replace a call's weight."""
    fix = f"draw {call.weights[0]} with mean zero and variance gain^2 / fan_in."
    return Remedy(call.module, fix, "kaiming")


def for_the_largest(calls: Iterable[Call], evidence: Evidence) -> Remedy | None:
    """Mend the largest parameter that some calls use, if it is unusually large."""
    sizes = {(c, n): relative_size(n, c, evidence) for c in calls for n in c.weights}
    if max(sizes.values(), default=0.0) < JUMP:
        return None
    call, name = max(sizes, key=sizes.__getitem__)
    if _is_matrix(name, call):
        return for_matrix(call)
    added = name != call.weights[0] or call.operation in ("add", "radd")
    if added and evidence.parameters[name].dim() == 1:
        return _for_bias(call, name)
    fix = (
        f"divide {name} by {entry_size(name, evidence):.2g}, and likewise any other as "
        "large."
    )
    return Remedy(call.module, fix, "pytorch-defaults")


def large_bias(call: Call, evidence: Evidence) -> str | None:
    """Name a product's bias, if it supplies most of the result."""
    biases = (n for n in call.weights[1:] if evidence.parameters[n].dim() == 1)
    large = (n for n in biases if entry_size(n, evidence) > call.size.rms / 2)
    return next(large, None) if call.fan_in else None


def for_the_jump(evidence: Evidence, until: Call) -> Remedy | None:
    """Mend the largest rise of the signal up to a call, unless several add to it."""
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
        amplifies = _gain(call) > JUMP and not large_bias(call, evidence)
        if amplifies and not _amplifies_alone(call, run.products):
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


def _gain(call: Call) -> float:
    """Return how many times a matrix raises a signal that is not small."""
    matrix = call.fan_in > 1 and call.operation not in RECURRENT
    entering = call.source.rms if call.source else 1.0
    return call.size.rms / max(1.0, entering) if matrix else 0.0


def _amplifies_alone(call: Call, products: list[Call]) -> bool:
    others = (other for other in products if other.weights != call.weights)
    limit = max(JUMP / 2, min(_gain(call) / ORDINARY, JUMP))
    return call.direct and all(_gain(other) <= limit for other in others)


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
        return _for_bias(call, bias)
    if call.fan_in > 1:
        return for_matrix(call) if _gain(call) > JUMP else None
    return for_the_largest([call], evidence)


def _for_bias(call: Call, name: str) -> Remedy:
    fix = f"start {name}, and any other large hidden bias, at zero."
    return Remedy(call.module, fix, "pytorch-defaults")
