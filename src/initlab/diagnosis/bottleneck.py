"""One large matrix that passes little but the sum of its inputs.

A small constant matrix is soon outgrown by its updates. A large one limits the
learning rate, so that the other directions take long to open.
"""

from itertools import takewhile

import torch
from torch import Tensor

from initlab.diagnosis.evidence import Evidence, Pass
from initlab.diagnosis.remedies import for_matrix
from initlab.diagnosis.report import Finding, severity_of
from initlab.diagnosis.thresholds import SUMMED_SIGNAL
from initlab.diagnosis.twins import is_constant, is_one_sided
from initlab.tracing import Call
from initlab.tracing.sizes import real

MOST_EXAMPLES = 64


def summing_layer(evidence: Evidence) -> Finding | None:
    """Find a hidden layer of that sort, with no way round it."""
    run = evidence.start
    for call in run.products:
        size, entering = call.size.rms, call.source.rms if call.source else 1.0
        if size <= SUMMED_SIGNAL.warning * max(1.0, entering) or not call.direct:
            continue
        name = call.weights[0]
        # The units of a depthwise filter read different channels.
        shared = call.fan_in > 1 and evidence.parameters[name].shape[1:2] != (1,)
        hidden = shared and run.depths.get(call) and name in run.gradients
        if not (hidden and is_one_sided(name, evidence) and _carries_all(call, run)):
            continue
        # What spread the weights have passes the other directions.
        limit = SUMMED_SIGNAL.error * (1 if is_constant(name, evidence) else 2)
        severity = severity_of(size > limit and not _is_normalized(call, run))
        message = (
            f"The mean of {name} outweighs its spread, so every unit computes about "
            f"the same sum, which has rms {size:.2g}. No signal goes round that layer."
        )
        module, fix, _ = for_matrix(call)
        chapter = "constant-init"
        return Finding("exploding", severity, module, message, size, 1, fix, chapter)
    return None


def _carries_all(call: Call, run: Pass) -> bool:
    """Say whether no layer lies beside a call, and no shortcut passes it."""
    height, depth = run.heights[call], run.depths[call]
    others = (c for c in run.depths if c is not call and run.heights[c] <= height)
    if not all(run.heights[c] < height and run.depths[c] > depth for c in others):
        return False
    # A shortcut that starts at the data is not in the graph, but shows in the outputs.
    return height > 1 or all(map(_has_two_directions_at_most, run.scores))


def _has_two_directions_at_most(scores: Tensor) -> bool:
    """Say whether examples differ as they would through one number and a ReLU."""
    rows = real(torch.atleast_2d(scores)).flatten(1)[:MOST_EXAMPLES].cpu().double()
    powers = torch.linalg.svdvals((rows - rows.mean(0)).nan_to_num(0, 0, 0)) ** 2
    return bool(powers[:2].sum() >= 0.9 * powers.sum())


def _is_normalized(call: Call, run: Pass) -> bool:
    onward = run.calls[run.calls.index(call) + 1 :]
    between = takewhile(lambda later: not later.fan_in, onward)
    return any("norm" in later.operation for later in between)
