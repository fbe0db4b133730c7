"""Targets that lie far from a model's first outputs."""

from contextlib import suppress

from torch import Tensor
from torch.autograd import grad

from initlab.diagnosis.report import Finding, severity_of
from initlab.diagnosis.thresholds import ORDINARY, TARGET_OFFSET
from initlab.tracing import Call, Size, norm, size_of
from initlab.tracing.sizes import real


def distant_targets(loss: Tensor, outputs: list[Tensor]) -> Size | None:
    """Measure an output's errors, if they are large and the loss squares them.

    A Newton step on the output then reaches the targets, and takes the loss to zero.
    """
    if not (value := loss.item()) > ORDINARY**2:
        return None
    for output in outputs:
        # The loss may not use it, be linear in it, or have no second derivative.
        with suppress(RuntimeError):
            (pull,) = grad(loss, output, create_graph=True)
            (bend,) = grad(pull.square().sum() / 2, output, retain_graph=True)
            squares, curvature = norm(pull) ** 2, (real(pull) * real(bend)).sum().item()
            if curvature > 0 and abs(squares**2 / curvature / 2 - value) < value / 10:
                errors = real(pull) * (squares / curvature)
                size = size_of(errors.reshape(len(errors), -1))
                return size if size.rms > ORDINARY * size_of(output).rms else None
    return None


def too_far(errors: Size | None, heads: list[Call]) -> Finding | None:
    """Report targets whose offset or size the weights would have to make."""
    if errors is None or not heads:
        return None
    rms, variation = errors
    offset = rms / max(variation or rms, 1.0)
    if offset <= TARGET_OFFSET.warning and rms <= ORDINARY**2:
        return None
    varies = (
        "" if variation is None else f", and that distance varies by {variation:.2g}"
    )
    message = f"The targets lie {rms:.2g} from the outputs{varies}."
    fix = "standardize the targets, and undo that on the predictions."
    severity = severity_of(offset > TARGET_OFFSET.error)
    module = heads[-1].module
    return Finding(
        "output-scale", severity, module, message, rms, 1, fix, "heads-and-adapters"
    )
