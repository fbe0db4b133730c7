"""Targets that lie far from a model's first outputs."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor

from initlab.diagnosis.report import Finding, severity_of
from initlab.diagnosis.thresholds import ORDINARY, TARGET_OFFSET
from initlab.guards import map_tensors
from initlab.tracing import Call, Size, measurable, norm, size_of


def distant_targets(
    loss: Callable[[Any], Tensor],
    value: float,
    output: Any,
    scores: Tensor,
    pull: Tensor,
) -> Size | None:
    """Measure the errors of ``scores``, if they are large and the loss squares them.

    Whatever its scale, such a loss over the squared length of its gradient ``pull``
    gives the step to the targets. Taking that step shows whether it is one.
    """
    length = norm(pull) if measurable(pull) else 0.0
    far = ORDINARY * max(1.0, norm(scores) / scores.numel() ** 0.5)
    if not length or not 2 * value / length / pull.numel() ** 0.5 > far:
        return None
    errors = pull * (2 * value / length / length)
    moved = map_tensors(lambda t: t - errors if t is scores else t, output)
    with suppress(RuntimeError, ValueError):  # Another loss may refuse those values.
        if abs(loss(moved).item()) < value / 100:
            return size_of(errors.reshape(len(errors), -1))
    return None


def too_far(errors: Size | None, heads: list[Call]) -> Finding | None:
    """Report targets whose offset or size the weights would have to make."""
    if errors is None or not heads:
        return None
    rms, variation = errors
    offset = rms / max(variation or rms, 1.0)
    if offset <= TARGET_OFFSET.warning and rms <= ORDINARY**2:
        return None
    message = f"The targets lie {rms:.2g} from the outputs."
    if variation is not None:
        message = f"{message[:-1]}, and that distance varies by {variation:.2g}."
    fix = "standardize the targets, and undo that on the predictions."
    severity = severity_of(offset > TARGET_OFFSET.error)
    module = heads[-1].module
    return Finding(
        "output-scale", severity, module, message, rms, 1, fix, "heads-and-adapters"
    )
