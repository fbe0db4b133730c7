"""Faults that no rescaling repairs: bad numbers and dead weights."""

import math
from itertools import pairwise

from initlab.diagnosis import thresholds
from initlab.diagnosis.evidence import Evidence, Pass
from initlab.diagnosis.report import Finding, count, owner, place, severity_of, some
from initlab.tracing import Call, measurable, norm
from initlab.tracing.calls import RECURRENT


def non_finite(evidence: Evidence) -> Finding | None:
    """Trace a NaN or an infinity back to a stored tensor, the batch or a call."""

    def found(module: str, value: float, message: str, fix: str) -> Finding:
        return Finding(
            "non-finite", "error", module, message, value, 1, fix, "pitfalls"
        )

    start = evidence.start
    gradients = {n: g for n, g in start.gradients.items() if not math.isfinite(g or 0)}
    failed = bool(gradients) or not start.finite
    for name, tensor in (evidence.parameters | evidence.buffers).items():
        # An infinite entry may be a mask, so it counts only if the pass failed.
        size = evidence.norms[name] if name in evidence.norms else norm(tensor)
        if math.isnan(size) or (failed and math.isinf(size) and name in evidence.norms):
            fix = f"initialize {name}; after to_empty, every tensor needs filling."
            return found(owner(name), size, f"{name} holds {size}.", fix)
    if not failed:
        return None
    first = next((c for c in start.calls if not math.isfinite(c.size.rms)), None)
    for index, tensor in enumerate(filter(measurable, evidence.inputs)):
        size = norm(tensor)
        if math.isnan(size) or (math.isinf(size) and index == 0):  # Others may mask.
            fix = "remove or fill in those entries of the data."
            return found("", size, f"The batch holds {size}.", fix)
    if first is not None and not start.finite:
        before = [call.size.rms for call in start.calls[: start.calls.index(first)]]
        message = f"The result of {first.operation} holds {first.size.rms}"
        if max(before, default=0) > thresholds.SIGNAL.warning:
            message += f", after the signal grew to {max(before):.2g}."
            fix = "draw the weights before it with variance 2 / fan_in or less."
        else:
            message += "."
            fix = "guard the division, root, logarithm or mask just before it."
        return found(first.module, first.size.rms, message, fix)
    if not start.finite:
        message = "Every layer is finite, but the output or the loss is not."
        fix = "guard the division, root or logarithm that follows the last layer."
        return found("", math.nan, message, fix)
    name, value = [*gradients.items()][-1]
    spoiled = [c.module for c in start.calls if not math.isfinite(c.gradient or 0)]
    message = f"The output is finite, but the gradient of {name} is {value}."
    fix = "add a small constant inside any root or norm of zero, or shrink the weights."
    module = spoiled[-1] if spoiled else owner(name)
    return found(module, value or math.nan, message, fix)


def no_gradient(evidence: Evidence) -> Finding | None:
    """Find weights whose gradient stays zero or absent after the others have moved."""
    woken = evidence.woken
    if all(woken.gradients.values()) and not evidence.dead_units:
        return None
    first_uses: dict[str, Call] = {}
    unfed = awaiting_input(evidence)
    for call in woken.calls:
        for name in evidence.matrices(call):
            if name in woken.gradients and name not in unfed:
                first_uses.setdefault(name, call)
    return (
        _dead(first_uses, evidence)
        or _cut_off(first_uses, woken)
        or _dead_units(first_uses, evidence)
    )


def awaiting_input(evidence: Evidence) -> list[str]:
    """Name the weights that lack a gradient because they were handed zeros.

    A first hidden state is the usual case. The zeros are no layer's doing.
    """
    gradients, names = evidence.woken.gradients, []
    if 0 not in gradients.values() or evidence.woken.blind:
        return []
    for call in evidence.woken.calls:
        blank = call.source is not None and call.source.rms == 0
        if call.size.rms == 0 and not blank:
            break
        recurrent = call.operation.removesuffix("_cell") in RECURRENT
        if blank or (recurrent and gradients.get(call.weights[0])):
            names += [n for n in evidence.matrices(call) if gradients.get(n) == 0]
    return names


def _found(module: str, fatal: bool, message: str, fix: str, chapter: str) -> Finding:
    severity = severity_of(fatal)
    return Finding("no-gradient", severity, module, message, 0, 1, fix, chapter)


def _dead(matrices: dict[str, Call], evidence: Evidence) -> Finding | None:
    woken = evidence.woken
    dead = [name for name in matrices if woken.gradients[name] == 0]
    if not dead:
        return None
    first, most = matrices[dead[0]], 2 * len(dead) >= len(matrices)
    tally = (
        f"The gradient is exactly zero for {len(dead)} of "
        f"{count(len(matrices), 'weight')}, first {dead[0]}, and stays so after "
        "the other parameters have moved."
    )
    zeros = {zero: c for c in woken.calls if (zero := _dead_zero(c, evidence))}
    if zeros:
        zero = next(iter(zeros))
        trainable = zero in woken.gradients
        state = "zero" if trainable else "zero and frozen"
        message = f"{tally} The cause: {zero} is {state}."
        fix = _redraw_zeros(zeros, woken) if zeros[zero].fan_in else _raise_gains(zero)
        return _found(zeros[zero].module, trainable or most, message, fix, "zero-init")
    for before, call in pairwise(woken.calls):
        moved = any(woken.gradients.get(name) for name in call.weights)
        if call.size.rms == 0 < before.size.rms and not moved:
            message = (
                f"{tally} The result of {call.operation} after {place(before.module)} "
                "is zero throughout."
            )
            fix = "start the biases before it at zero and the weights with mean zero."
            # A function has no module of its own, so name the layer that feeds it.
            inside = not call.module or before.module.startswith(f"{call.module}.")
            module = before.module if inside else call.module
            blind = any(h.source and h.source.variation == 0 for h in woken.heads)
            # Or it is itself an output, beside others that are sound.
            blind |= any(
                o.gradient and o.size.rms == 0 and o.shape == call.shape
                for o in woken.outputs
            )
            return _found(module, most or blind, message, fix, "kaiming")
    fix = "look for a flat function after it, such as a rounding or a mask."
    fatal = most and dead[0] == next(iter(matrices))
    # A zero gain that saw no signal either, because an earlier one was zero too.
    for call in evidence.zero_gains(woken):
        if woken.gradients.get(gain := call.weights[0]) == 0:
            first, fix = call, _raise_gains(gain)
            break
    return _found(first.module, fatal, tally, fix, "zero-init")


def _raise_gains(first: str) -> str:
    return f"start {first} at one, and any other zero gain that gets no gradient."


def _redraw_zeros(zeros: dict[str, Call], run: Pass) -> str:
    """Draw all but the last zero of each chain, which then wakes, as in an adapter."""
    following = dict(pairwise(run.products))

    def starved(call: Call | None) -> bool:
        return bool(call and call.source and not call.source.variation)

    matrices = {name: call for name, call in zeros.items() if call.fan_in}
    _, *later = matrices
    last = [
        n for n in later if starved(zeros[n]) and not starved(following.get(zeros[n]))
    ]
    drawn = some(name for name in matrices if name not in last)
    kept = f", and leave {some(last)} at zero" if last else ""
    return f"draw {drawn} at random, with variance 1 / fan_in{kept}."


def _dead_units(matrices: dict[str, Call], evidence: Evidence) -> Finding | None:
    name = next((name for name in matrices if name in evidence.dead_units), None)
    if name is None:
        return None
    dead = evidence.dead_units[name]
    message = (
        f"{int(dead.sum())} of the {dead.numel()} units of {name} have weights of "
        "zero, and no gradient even after the other parameters have moved."
    )
    fix = f"draw all of {name} at random."
    return _found(matrices[name].module, False, message, fix, "zero-init")


def _dead_zero(call: Call, evidence: Evidence) -> str | None:
    """Name a zero weight or gain of this call that will stay zero."""
    gradients = evidence.woken.gradients
    zeros = [n for n in call.weights if gradients.get(n, 0) == 0 == evidence.norms[n]]
    matrices = [name for name in evidence.matrices(call) if name in zeros]
    if matrices and call.fan_in:
        return matrices[0]
    silences = call.size.rms == 0 and call.source is not None and call.source.rms > 0
    is_gain = zeros and not call.fan_in and zeros[0] == call.weights[0]  # Not its bias.
    return zeros[0] if is_gain and silences else None


def _cut_off(matrices: dict[str, Call], run: Pass) -> Finding | None:
    """Find weights that take part in the forward pass, and not in the backward."""
    idle = [name for name in matrices if run.gradients[name] is None]
    # A branch may be left over, or be a teacher. It is the body that was cut off if no
    # weight with a gradient reads what the first one reads.
    stem = next(iter(matrices.values()), None)
    fed = {call.source for name, call in matrices.items() if run.gradients[name]}
    beheaded = stem in run.unreached and stem.source not in fed
    cut = [
        n for n in idle if matrices[n] in (run.unreached if beheaded else run.detached)
    ]
    if not cut:
        return None
    message = (
        f"{len(cut)} of {count(len(matrices), 'weight')}, first {cut[0]}, are used "
        "but cut off from the output in the backward pass."
    )
    fix = "remove the detach or no_grad, or freeze them with requires_grad_(False)."
    fatal = beheaded and 2 * len(cut) >= len(matrices)
    return _found(matrices[cut[0]].module, fatal, message, fix, "pitfalls")
