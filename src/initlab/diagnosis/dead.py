"""Weights that never get a gradient."""

import re
from collections import Counter
from itertools import dropwhile, pairwise, takewhile

from initlab.diagnosis.drops import for_the_drop
from initlab.diagnosis.evidence import Evidence, Pass
from initlab.diagnosis.remedies import Remedy, for_the_largest
from initlab.diagnosis.report import Finding, count, place, severity_of, some
from initlab.tracing import Call
from initlab.tracing.calls import ACTIVATIONS, RECURRENT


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
    first, spare = matrices[dead[0]], _can_be_spared(dead, matrices, evidence)
    most = 2 * len(dead) >= len(matrices) and not spare
    tally = (
        f"The gradient is exactly zero for {len(dead)} of "
        f"{count(len(matrices), 'weight')}, first {dead[0]}, and stays so after "
        "the other parameters have moved."
    )
    found = ((zero, c) for c in woken.calls if (zero := _dead_zero(c, evidence)))
    # A zero that something else keeps from waking is no cause.
    zeros = dict(dropwhile(lambda pair: not _blocks(*pair, woken), found))
    silenced = _silenced(evidence)
    biased = silenced and woken.blind and _for_its_input(silenced[1], evidence)
    if zeros and not biased:
        zero = _culprit(zeros, woken)
        trainable = zero in woken.gradients
        state = "zero" if trainable else "zero and frozen"
        message = f"{tally} The cause: {zero} is {state}."
        fix = _redraw_zeros(zeros, woken) if zeros[zero].fan_in else _raise_gains(zero)
        fatal = most or (trainable and not spare)
        return _found(zeros[zero].module, fatal, message, fix, "zero-init")
    if silenced:
        return _silent_function(*silenced, tally, most, evidence)
    flat = "look for a flat function after it: a rounding, a mask or an underflow."
    module, fix, chapter = for_the_drop(evidence) or (first.module, flat, "zero-init")
    fatal = (most or woken.blind) and dead[0] == next(iter(matrices))
    # A zero gain that saw no signal either, because an earlier one was zero too.
    for call in evidence.zero_gains(woken):
        if woken.gradients.get(gain := call.weights[0]) == 0:
            return _found(call.module, fatal, tally, _raise_gains(gain), "zero-init")
    return _found(module, fatal, tally, fix, chapter)


def _culprit(zeros: dict[str, Call], run: Pass) -> str:
    """Pick the first zero, or a gain that ends the signal which went round that one."""
    first = next(iter(zeros))
    reached = [call for call in run.calls if call.source and call.source.variation]
    gains = (n for n, call in zeros.items() if call in reached[-1:] and not call.fan_in)
    return next(gains, first) if zeros[first].fan_in else first


def _silenced(evidence: Evidence) -> tuple[Call, Call] | None:
    """Find a call that turns a result to zero for good, with no zero weight."""
    run = evidence.woken
    for before, call in pairwise(run.calls):
        if call.size.rms == 0 < before.size.rms:
            moved = any(run.gradients.get(name) for name in call.weights)
            if not (moved or _dead_zero(call, evidence)):
                return before, call
    return None


def _silent_function(
    before: Call, call: Call, tally: str, most: bool, evidence: Evidence
) -> Finding:
    woken = evidence.woken
    message = (
        f"{tally} The result of {call.operation} after {place(before.module)} is zero "
        "throughout."
    )
    fix = "start the biases before it at zero and the weights with mean zero."
    if cause := _for_its_input(call, evidence) or for_the_drop(evidence):
        fix = cause.fix
    # A function has no module of its own, so name the layer that feeds it.
    inside = not call.module or before.module.startswith(f"{call.module}.")
    module = before.module if inside else call.module
    # It may itself be an output, beside others that are sound.
    silent = any(
        o.gradient and o.size.rms == 0 and o.shape == call.shape for o in woken.outputs
    )
    fatal = most or silent or _loses_an_output(woken)
    return _found(module, fatal, message, fix, "kaiming")


def _for_its_input(call: Call, evidence: Evidence) -> Remedy | None:
    """Mend a large parameter between a call and the activation before it."""
    calls = evidence.woken.calls
    earlier = reversed(calls[: calls.index(call)])
    feeding = takewhile(lambda other: other.operation not in ACTIVATIONS, earlier)
    return for_the_largest(feeding, evidence)


def _can_be_spared(
    dead: list[str], matrices: dict[str, Call], evidence: Evidence
) -> bool:
    """Say whether nothing needs the dead weights, and they are few or have likes."""
    alive = [name for name in matrices if evidence.woken.gradients[name]]
    # Likes hold the same place in repeated blocks. Values are no stand-in for queries.
    lost, working = (
        Counter((re.sub(r"\d+", "", n), evidence.parameters[n].shape) for n in names)
        for names in (dead, alive)
    )
    minor = 4 * len(dead) < len(matrices) or lost <= working
    unread = _loses_an_input({*dead}, evidence.start)
    return minor and not (unread or _loses_an_output(evidence.woken))


def _loses_an_input(dead: set[str], run: Pass) -> bool:
    """Say whether a dead first layer reads something that no other layer does."""
    gone = {call for call in run.products if dead.intersection(call.weights)}
    others = (c for c in run.products if c not in gone and c.gradient is not None)
    fed = {call.source for call in others} - {None}
    return any(run.heights[call] == 1 and call.source not in fed for call in gone)


def _loses_an_output(run: Pass) -> bool:
    """Say whether some last layer gets no variation, and no other can stand in."""
    starved = [h for h in run.heads if h.source and h.source.variation == 0]
    # Last layers of one shape that make one output are terms of a sum, as experts are.
    spare = {head.shape[1:] for head in run.heads if head not in starved}
    return any(len(run.outputs) > 1 or h.shape[1:] not in spare for h in starved)


def _blocks(zero: str, call: Call, run: Pass) -> bool:
    """Say whether a zero is frozen, or ends a signal that reaches it."""
    if zero not in run.gradients:
        return True
    if call.source and call.source.rms == 0:
        return False
    onward = run.calls[run.calls.index(call) :]
    constant = takewhile(lambda later: not later.size.variation, onward)
    return any(later.size.rms == 0 for later in constant)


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
