"""Follow the units of a matrix that start at zero, until they get a gradient."""

from torch import Tensor

from initlab.diagnosis.evidence import Pass
from initlab.diagnosis.thresholds import DEAD_UNITS
from initlab.tracing import measurable


def zero_units(run: Pass, trainable: dict[str, Tensor]) -> dict[str, Tensor]:
    """Mark the hidden units whose weights are zero, as in a part of a packed matrix."""
    marks = {}
    for call, depth in run.depths.items():
        suspect = depth and call.fan_in > 1 and call.unit_gradients is not None
        for name in trainable.keys() & call.weights if suspect else ():
            weight = trainable[name]
            if weight.dim() == 2 and measurable(weight):
                inputs_axis = int(weight.shape[1] == call.fan_in)
                marks[name] = ~weight.any(inputs_axis, keepdim=True)
    return {name: zero for name, zero in marks.items() if _mostly(zero)}


def wake(dormant: dict[str, Tensor], gradients: dict[str, Tensor]) -> set[str]:
    """Unmark the units that have a gradient, and name the weights that had any."""
    stirred = set()
    for name in dormant.keys() & gradients:
        zero = dormant.pop(name)
        still = zero & (gradients[name].ne(0).sum_to_size(zero.shape) == 0)
        if _mostly(still):
            dormant[name] = still
        if not still.equal(zero):
            stirred.add(name)
    return stirred


def _mostly(marks: Tensor) -> bool:
    return int(marks.count_nonzero()) > DEAD_UNITS * marks.numel()
