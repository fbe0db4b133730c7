"""Find the one step at which the examples stop differing, and the tensor behind it."""

from itertools import accumulate, pairwise

from initlab.diagnosis.evidence import Evidence, Pass
from initlab.diagnosis.graph import varying_share
from initlab.diagnosis.remedies import (
    Remedy,
    for_matrix,
    for_the_largest,
    relative_size,
)
from initlab.diagnosis.thresholds import LEVERAGE, NEGLIGIBLE, ORDINARY
from initlab.tracing import Call


def for_the_drop(evidence: Evidence) -> Remedy | None:
    """Mend a signal that is lost in one step, and not a little in every layer."""
    step = _steepest_step(evidence.start)
    if largest := for_the_largest(step, evidence):
        return largest
    small = [call for call in evidence.start.calls if _is_small(call, evidence)]
    if (call := next((call for call in step if call in small), None)) is None:
        return None
    if not call.fan_in:
        fix = f"start {call.weights[0]} at one."
        return Remedy(call.module, fix, "pytorch-defaults")
    lone = all(other.weights == call.weights for other in small if other.fan_in)
    return for_matrix(call) if lone else None


def _is_small(call: Call, evidence: Evidence) -> bool:
    """Say whether a small weight or gain shrinks a signal. A zero may be deliberate."""
    entering = call.source.rms if call.source else 1.0
    if not call.weights or ORDINARY * (call.size.variation or 0.0) >= entering:
        return False
    bias = call.operation in ("add", "radd", "sub")
    size = relative_size(call.weights[0], call, evidence)
    return not bias and 0 < size < 1 / ORDINARY


def _steepest_step(run: Pass) -> list[Call]:
    """List the calls between two layers' inputs, if most of the loss lies there."""
    layers = [call for call in run.products if call.source and call in run.depths]
    # Layers that read one signal side by side make one step.
    readers = [*layers[:1], *(b for a, b in pairwise(layers) if a.source != b.source)]
    shares = [max(varying_share(call), NEGLIGIBLE) for call in reversed(readers)]
    # The best from each on, since a faint side branch does not end the signal.
    left = [*accumulate(shares, max), 1.0][::-1]
    falls = [after / before for before, after in pairwise(left)]
    fall = min(falls, default=1.0)
    if fall >= min(LEVERAGE.error, (left[-1] / fall) ** 2):
        return []
    index = falls.index(fall)
    start = run.calls.index(readers[index - 1]) if index else 0
    return run.calls[start : run.calls.index(readers[index])]
