"""Early time steps that get little gradient, and whether the task needs them."""

import math
from collections import defaultdict

import torch
from torch import Tensor
from torch.nn.functional import normalize

from initlab.diagnosis import measures
from initlab.diagnosis.evidence import Pass
from initlab.diagnosis.report import Finding, Severity
from initlab.diagnosis.thresholds import DEPENDENT, FAINT_STEP, LOST_STEP
from initlab.tracing import Call
from initlab.tracing.candidates import GATED
from initlab.tracing.sizes import real

MOST_EXAMPLES = 64  # Every pair of them is compared, at every step.


def forgetting(run: Pass) -> Finding | None:
    """Warn of early steps that get no gradient, whatever the task."""
    histories = [(call, call.steps) for call in run.calls if call.steps]
    reuses = defaultdict(list)
    for call in run.products:
        if call.gradient is not None and call.source:  # A table has no memory.
            # By shape too: a head shared by the levels of a pyramid is no recurrence.
            reuses[call.weights, call.shape[1:]].append(call)
    # Attention uses one packed matrix up to three times, which is no recurrence.
    loops = [calls for calls in reuses.values() if len(calls) > 3]
    # Behind a zero that is part of the loop, the gradient is faint only until it moves.
    if not any(calls[0] in run.opened for calls in loops):
        histories += [(c[0], [k.gradient or 0.0 for k in c]) for c in loops]
    for call, steps in histories:
        if lost := _faint(steps, LOST_STEP):
            ratio = steps[0] / max(steps)
            message = (
                f"The first {lost} of {len(steps)} steps get almost no gradient (the "
                f"first gets {ratio:.2g} of the largest). A task that depends on them "
                "will not be learned."
            )
            return _found("warning", call, message, ratio)
    return None


def out_of_reach(run: Pass) -> Finding | None:
    """Find a loss that depends on steps with a faint gradient, and on no others."""
    # With any way round the recurrence, the steps might reach the output by that.
    # Further calls of the same layers are no such way if each has an output of its own.
    layers = len({call.weights for call in run.depths})
    calls = len(run.depths) / max(1, len(run.scores))
    if run.residuals is None or measures.depth(run) < max(layers, calls):
        return None
    for call in run.calls:
        if call.sequence is None or not _faint(call.steps, FAINT_STEP):
            continue
        values = real(call.sequence[:, :MOST_EXAMPLES]).cpu()
        values = values - values.mean(1, keepdim=True)
        # A later step drowns an earlier one only if it differs between examples.
        pulls = (values.norm(dim=(1, 2)) * values.new_tensor(call.steps)).tolist()
        faint, scores = _faint(pulls, FAINT_STEP), _dependence(values, run.residuals)
        best = max(scores[:faint], default=0.0)
        if best > DEPENDENT and best > 3 * max(scores[faint:]):
            step = scores.index(best)
            ratio = pulls[step] / max(pulls)
            message = (
                f"The loss depends on step {step + 1} of {len(scores)}, which gets "
                f"{ratio:.2g} of the largest gradient, and on none that gets much."
            )
            return _found("error", call, message, ratio)
    return None


def _faint(steps: list[float], share: float) -> int:
    """Count the opening steps whose gradient has decayed below a share of the most."""
    limit = share * max(steps, default=0.0)
    count = next((i for i, gradient in enumerate(steps) if gradient >= limit), 0)
    # Exact zeros up to an ordinary gradient are padding, not decay.
    return count if any(steps[:count]) else 0


def remedy(call: Call) -> tuple[str, str]:
    """Return the fix that lengthens a recurrence's memory, and its chapter."""
    gate = "update" if call.operation.startswith("gru") else "forget"
    fix = f"raise the {gate} gate's total bias to about the log of the length."
    if call.operation not in GATED:
        fix = "draw the recurrent weights with orthogonal_."
    return fix, "recurrent-networks"


def _found(severity: Severity, call: Call, message: str, ratio: float) -> Finding:
    fix, chapter = remedy(call)
    return Finding("vanishing", severity, call.module, message, ratio, 1, fix, chapter)


def _dependence(sequence: Tensor, residuals: Tensor) -> list[float]:
    """Score each step by whether examples alike there have residuals that are alike."""
    rows = real(residuals[:MOST_EXAMPLES]).cpu()
    if len(rows) != sequence.shape[1]:
        return []
    target = _likeness((rows - rows.mean(0)).reshape(1, len(rows), -1))[0]
    # Between unrelated things, this correlation has a variance of one over the pairs.
    return (_likeness(sequence) @ target.to(sequence) * math.sqrt(len(target))).tolist()


def _likeness(centred: Tensor) -> Tensor:
    """For each step, return how alike each two examples are, as a unit vector."""
    # Directions only, or two outliers that met by chance would decide it.
    directions, examples = normalize(centred, dim=2), centred.shape[1]
    rows, columns = torch.triu_indices(examples, examples, 1, device="cpu")
    pairs = (directions @ directions.mT)[:, rows, columns]
    return normalize(pairs - pairs.mean(1, keepdim=True))
