"""The numbers on which verdicts about scale rest."""

import math
from itertools import pairwise

from initlab.diagnosis.evidence import Evidence, Pass
from initlab.diagnosis.thresholds import NEGLIGIBLE, ORDINARY
from initlab.tracing import Call
from initlab.tracing.calls import ACTIVATIONS, GAINS
from initlab.tracing.candidates import GATED

# One example shows variation only through the gradient, which pooling dilutes.
SINGLE_EXAMPLE_SLACK = 30.0
# With no output bias to limit it, the learning rate can make up for a weak path.
FROZEN_HEAD_SLACK = 100.0
HALF_OPEN_GATES = 0.25  # What two gates pass in a sound recurrent cell.
# A faint way round a constant token soon widens. The factor comes from training.
OPENED_PATH = 5.0
NORM_EPSILON = 1e-5  # What torch's normalization layers add to a variance.


def leverage(evidence: Evidence) -> float | None:
    """Return how far a step of SGD can move the examples' outputs apart.

    A layer moves the output by (gradient at its result) x (length of its input).
    Only the part of the input that varies across examples can tell them apart, but
    the whole of it limits the learning rate, as does a bias, whose input is one. This
    is the ratio of the best of the first to the worst of the second.
    """
    start = evidence.start
    at_head = max((head.gradient or 0.0 for head in start.heads), default=0.0)
    trained = [
        c for c in start.calls if not start.gradients.keys().isdisjoint(c.weights)
    ]
    products = [call for call in trained if call.fan_in]
    if not at_head or not products:
        return None
    trained_head = any(head in products for head in start.heads)
    useful, whole = 0.0, at_head * (1.0 if trained_head else 1 / FROZEN_HEAD_SLACK)
    # A zero head soon grows, so the body is judged as under an ordinary one.
    opening = min(start.opened.get(head, 1.0) for head in start.heads)
    for call in products:
        reach = _reach(call, start) / (opening if call in start.hidden else 1.0)
        variation = _variation(call, products[0], evidence.varied)
        entering = call.source.rms if call.source else 1.0
        size = variation if call.centred else entering
        useful = max(useful, reach * variation)
        whole = max(whole, reach * size, _pull_of_bias(call, evidence))
    if evidence.varied:
        small = [call for call in start.normalizations if call.size.rms < 1 / ORDINARY]
        # One or two small gains soon grow, and more hold one another back.
        growing = {*start.opened, *(small if len(small) < 3 else ())}
        useful = max(useful, *(_pull_of_gain(c, c in growing) for c in trained))
    return min(1.0, useful / whole)


def _reach(call: Call, run: Pass) -> float:
    """Return the gradient that a call's weight gets, per unit of input."""
    reach = (call.gradient or 0.0) * math.sqrt(call.fan_in)
    # Gates lie between a recurrent weight and the result, and may pass little.
    passed = call.operation in GATED and run.gradients.get(call.weights[0])
    if passed and call.source and call.source.rms:
        return min(reach, passed / call.source.rms / HALF_OPEN_GATES)
    return reach


def _pull_of_gain(call: Call, growing: bool) -> float:
    """A gain that starts small, as in LayerScale, can open a path by itself."""
    if call.source is None or not call.source.variation or not call.gradient:
        return 0.0
    pull = call.gradient * call.source.variation
    if growing and call.operation.endswith("norm"):
        return pull / math.hypot(call.source.rms, NORM_EPSILON**0.5)
    if call.operation not in GAINS:
        return 0.0
    return pull * OPENED_PATH if is_small_gain(call) else pull


def is_small_gain(call: Call) -> bool:
    """Say whether a call multiplies a signal by a parameter far below one."""
    entering = call.source.rms if call.source else 0.0
    return call.operation in GAINS and call.size.rms < entering / ORDINARY


def _pull_of_bias(call: Call, evidence: Evidence) -> float:
    # Measured, because a later BatchNorm cancels it. Capped, because a given loss can
    # pull all the examples one way, which says nothing about the start.
    biases = (name for name in call.weights if evidence.parameters[name].dim() == 1)
    measured = max((evidence.start.gradients.get(n) or 0.0 for n in biases), default=0)
    return min(measured, call.gradient or 0.0)


def _variation(call: Call, first: Call, varied: bool) -> float:
    if call.source is None:  # A table look-up: each index has a row of its own.
        if call.fixed is None or not call.gradient or not varied:
            return 1.0
        return min(1.0, OPENED_PATH * call.telling / call.gradient)
    if varied and call.source.variation is not None:
        return call.source.variation
    if call is first or not first.gradient or not call.gradient:
        return call.source.rms
    # A difference travels forward by the same factor as a gradient travels back.
    carried = first.size.rms * first.gradient / call.gradient
    return min(call.source.rms, SINGLE_EXAMPLE_SLACK * carried)


def amplifications(run: Pass) -> list[tuple[Call, float]]:
    """For each call, how much a relative disturbance there grows by the output.

    Gradient times signal does not change when one layer is scaled up and the next
    down, so a norm or a small embedding does not pass for an explosion.
    """
    at_end = sensitivity_at_end(run)
    # Not a residual stream, in which a small class token can hold all the gradient.
    # Nor a final softmax, at which the logarithm of a small probability is steep.
    body = run.calls[: run.calls.index(run.products[-1]) + 1] if run.products else []
    layers = filter(_is_layer, body)
    return [(call, sensitivity(call) / at_end) for call in layers if at_end]


def sensitivity_at_end(run: Pass) -> float:
    """Return the sensitivity with which those of earlier calls are compared."""
    at_heads = [(call.gradient or 0.0) * _size(call, run) for call in run.heads]
    # A head's result can cancel to nothing, so what enters it counts as well.
    heads = set(run.heads)
    ends = [a for a, b in pairwise(run.calls) if b in heads and not a.fan_in]
    # Not a loss among the outputs, whose size says nothing about the examples.
    outputs = [call for call in run.outputs if call.shape.numel() > 1]
    if run.calls and run.calls[-1].operation in ("softmax", "sigmoid"):
        outputs = []  # Nor probabilities, whose logarithm is steep at the smallest.
    return max([*at_heads, *map(sensitivity, outputs + ends[-1:])], default=0.0)


def _is_layer(call: Call) -> bool:
    return (
        bool(call.fan_in) or call.operation in ACTIVATIONS or "norm" in call.operation
    )


def _size(call: Call, run: Pass) -> float:
    """Return a result's size under the weight that the backward pass saw."""
    if call in run.opened and call.source:
        return run.opened[call] * call.source.rms
    return call.size.rms


def sensitivity(call: Call) -> float:
    """Return how much a relative disturbance of a call's result changes the loss."""
    # A recurrent layer hides its depth inside one call, so look at its input too.
    through_time = math.hypot(*call.steps) * (call.source.rms if call.source else 0.0)
    return max((call.gradient or 0.0) * call.spread, through_time)


def squared_error(run: Pass, head: Call) -> bool:
    """Say whether the loss grows with the square of the output, or probably will."""
    if run.growth is not None:
        return run.growth.degree > 1.5
    # One number or an image, and not a score for each class.
    return head.shape[-1:] == (1,) or head.operation.startswith("conv")


def size_is_earned(run: Pass) -> bool:
    """Say whether the loss is nearly met, or as often wants outputs larger."""
    if run.growth is None:
        return False
    degree, stake, _, proportional, close = run.growth
    # Under a loss on distances the terms cancel too, however wrong the outputs are.
    return close or (stake > max(1, 2 * degree) and not proportional)


def loss_is_flat(run: Pass) -> bool:
    """Say whether only rounding error comes back through a final normalization."""
    if len(run.calls) < 2 or not run.calls[-1].operation.endswith(("norm", "softmax")):
        return False
    *earlier, last = run.calls
    arrived = max((call.gradient or 0.0) * max(1, call.spread) for call in earlier)
    if not arrived < NEGLIGIBLE * (last.gradient or 0.0) or run.opened:
        return False
    # The logarithm of one tiny probability has a slope that dwarfs all the others.
    slopes = None if run.residuals is None else run.residuals.abs()
    return slopes is None or bool(ORDINARY**2 * slopes.median() > slopes.max())


def depth(run: Pass) -> int:
    """Count the weight layers on the shortest path from the deepest to the output."""
    return 1 + max(run.depths.values(), default=0)


def length(run: Pass) -> int:
    """Count the weight layers on the longest path to the output."""
    return max(run.heights.values(), default=0)


def has_shortcuts(run: Pass) -> bool:
    """Say whether skip connections bypass most of the weight layers."""
    return 2 * depth(run) < length(run)


def starved_batch_norm(run: Pass) -> bool:
    """Say whether some batch statistic rests on so few values that it is erratic."""
    shapes = [call.shape for call in run.calls if call.operation == "batch_norm"]
    return any(shape.numel() < 8 * shape[1] for shape in shapes)


def growth_per_layer(run: Pass) -> float:
    """Return the median factor on the variation from one weight layer to the next."""
    sizes = [
        c.source.variation or c.source.rms for c in run.calls if c.fan_in and c.source
    ]
    ratios = sorted(b / a for a, b in zip(sizes, sizes[1:], strict=False) if a and b)
    return ratios[len(ratios) // 2] if ratios else 1.0
