"""Signals that fade with depth."""

import math
from dataclasses import replace
from itertools import pairwise
from statistics import median

from initlab.diagnosis import measures, memory
from initlab.diagnosis.drops import for_the_drop
from initlab.diagnosis.evidence import Evidence, Pass
from initlab.diagnosis.remedies import Remedy, entry_size, for_every_layer, for_the_jump
from initlab.diagnosis.report import Finding, place, severity_of
from initlab.diagnosis.thresholds import (
    DEEP,
    JUMP,
    LEVERAGE,
    LEVERAGE_OF_SPARE,
    LEVERAGE_UNDER_OFFSET,
    ORDINARY,
)
from initlab.tracing import Call
from initlab.tracing.candidates import GATED


def vanishing(share: float | None, evidence: Evidence) -> Finding | None:
    """Report a low leverage, at the call from which the variation stays small."""
    if share is None or share >= LEVERAGE.warning:
        return None
    start = evidence.start
    products = start.products
    entering = products[0].source.rms if products[0].source else 1.0
    first = products[-1]
    for call in reversed(products):
        if call.spread > entering / ORDINARY:
            break
        first = call
    head = products[-1].source or products[-1].size
    left = head.rms if head.variation is None else head.variation
    factor = measures.growth_per_layer(start)
    decay = f", after a typical factor of {factor:.2g} per layer" if factor < 1 else ""
    message = (
        "A stable step hardly moves the examples' outputs apart: leverage is "
        f"{share:.2g}. The last layer's input has rms {head.rms:.2g} and varies by "
        f"{left:.2g}{decay}."
    )
    module, fix, chapter = _remedy(first, head.rms, left, evidence)
    sizes = (call.source for call in products[1:] if call.source)
    offset = any(rms > max(JUMP, ORDINARY * (varies or rms)) for rms, varies in sizes)
    limit = LEVERAGE_UNDER_OFFSET if offset else LEVERAGE.error
    severity = severity_of(share < limit)
    return Finding("vanishing", severity, module, message, share, 1, fix, chapter)


def _remedy(first: Call, rms: float, variation: float, evidence: Evidence) -> Remedy:
    """Choose the fix for a signal that reaches the last layer with this size."""
    start = evidence.start
    norms = start.normalizations
    shrunk = [n for n in norms if 0 < entry_size(n.weights[0], evidence) < 1 / ORDINARY]
    # A small gain inside a residual branch is deliberate, and the head does not see it.
    if shrunk and max(rms, norms[-1].size.rms) < 1 / ORDINARY:
        fix = "start the gains of the normalization layers at one."
        return Remedy(shrunk[0].module, fix, "pytorch-defaults")
    if gain := _narrow_gain(start):
        fix = (
            f"start {gain.weights[0]} at a factor of one, and any other small gain "
            "that no signal goes round."
        )
        return Remedy(gain.module, fix, "zero-init")
    if zeros := stacked_zeros(evidence):
        return Remedy(first.module, zeros.fix, zeros.chapter)
    if sudden := for_the_drop(evidence):
        return sudden
    if forgetful := _forgetful(start.products):
        return Remedy(forgetful.module, *memory.remedy(forgetful))
    if first.operation in GATED:
        fix = "draw its input weights with variance 4 / fan_in, to offset the gates."
        return Remedy(first.module, fix, "recurrent-networks")
    if _sigmoids_in_series(start) > 1:
        fix = "replace the hidden sigmoids with tanh or ReLU."
        return Remedy(first.module, fix, "xavier")
    if rms <= ORDINARY * variation:
        return Remedy(first.module, for_every_layer(evidence), "kaiming")
    # Something constant is holding the size up. If that is small, no rise caused it.
    if rms > 1 / ORDINARY and (jump := for_the_jump(evidence, start.products[-1])):
        return jump
    return Remedy(first.module, for_every_layer(evidence), "pytorch-defaults")


def _sigmoids_in_series(run: Pass) -> int:
    """Count the sigmoids whose result is the next layer's input, as a gate's is not."""
    calls = (c for c in run.calls if c.fan_in or c.operation == "sigmoid")
    return sum(
        math.isclose(call.size.rms, reader.source.rms, rel_tol=0.2)
        for call, reader in pairwise(calls)
        if not call.fan_in and reader.source
    )


def zero_gains(share: float | None, evidence: Evidence) -> Finding | None:
    """Report zero gains in a row on the only path, which wake one after another."""
    zeros = evidence.zero_gains(evidence.start) if share == 0 else []
    zeros = [call for call in zeros if _starves_the_next_layer(call, evidence.start)]
    # Neither a second call of the same layer, as in a Siamese pair, nor a frozen copy.
    zeros = [*{c.weights[0]: c for c in zeros if c.gradient is not None}.values()]
    if len(zeros) < 2:
        return None
    message = (
        f"{len(zeros)} gains are zero, with no way round them. "
        "Each gets a gradient only once the next has grown."
    )
    fix = f"start {zeros[0].weights[0]}, and the other zero gains, at one."
    # A normalization magnifies what little the first gain passes, which saves a pair.
    fatal = len(zeros) > 2 or zeros[-1] not in evidence.start.normalizations
    severity, module = severity_of(fatal), zeros[0].module
    return Finding("vanishing", severity, module, message, 0, 1, fix, "zero-init")


def _starves_the_next_layer(gain: Call, run: Pass) -> bool:
    later = (c.source for c in run.calls[run.calls.index(gain) + 1 :] if c.fan_in)
    source = next(later, None)
    return source is None or not source.variation


def vanishing_output(evidence: Evidence) -> Finding | None:
    """Report an output that cannot be learned, although another can."""
    if (run := evidence.faint_output) is None:
        return None
    alone = replace(evidence, start=run)
    finding = vanishing(measures.leverage(alone), alone)
    if finding is None:
        return None
    last = place(run.products[-1].module)
    message = f"{finding.message} This concerns the output that comes from {last}."
    spare = evidence.start.growth is None and finding.measured > LEVERAGE_OF_SPARE
    severity = "warning" if spare else finding.severity
    return replace(finding, message=message, severity=severity)


def _narrow_gain(run: Pass) -> Call | None:
    """Find a small gain that carries what variation the output has."""
    least = max(map(measures.sensitivity, run.heads), default=0.0) / ORDINARY
    gains = filter(measures.is_small_gain, run.calls)
    return next((call for call in gains if measures.sensitivity(call) > least), None)


def _forgetful(products: list[Call]) -> Call | None:
    """Find a recurrent layer that varies, but not at the step that is read from it."""
    for layer, reader in pairwise(products):
        left = reader.source.variation if layer.steps and reader.source else None
        if left is not None and left < layer.spread / ORDINARY:
            return layer
    return None


def stacked_zeros(evidence: Evidence) -> Finding | None:
    """Warn of a zero weight that reads only the bias of another."""
    parameters, norms = evidence.parameters, evidence.norms
    zero = {name for name, p in parameters.items() if p.dim() > 1 and not norms[name]}
    calls = [c for c in evidence.start.products if zero.intersection(c.weights)]
    for call in calls[1:] if evidence.varied else ():
        if call.source and call.source.variation == 0 < call.source.rms:
            name = next(name for name in call.weights if name in zero)
            message = (
                f"{name} is zero, and so is a weight before it. Only biases connect "
                "the two, so they leave zero slowly."
            )
            fix = "keep the last zero, and draw the weights before it at random."
            return Finding(
                "vanishing", "warning", call.module, message, 0, 1, fix, "zero-init"
            )
    return None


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
