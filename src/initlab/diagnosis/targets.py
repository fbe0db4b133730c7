"""Targets that lie far from a model's first outputs."""

from contextlib import suppress
from operator import itemgetter

from torch import Tensor
from torch.autograd import grad

from initlab.diagnosis.evidence import Evidence
from initlab.diagnosis.remedies import large_bias
from initlab.diagnosis.report import Finding, severity_of
from initlab.diagnosis.thresholds import ORDINARY, TARGET_DISTANCE, TARGET_OFFSET
from initlab.tracing import Size, norm, size_of
from initlab.tracing.sizes import real


def distant_targets(loss: Tensor, outputs: list[Tensor]) -> Size | None:
    """Measure an output's errors, if they are large and the loss squares them.

    Newton steps on the outputs then reach the targets, and take the loss to zero.
    """
    if not (value := loss.item()) > ORDINARY**2:
        return None
    distant = []
    for output in outputs:
        # The loss may not use it, be linear in it, or have no second derivative.
        with suppress(RuntimeError):
            (pull,) = grad(loss, output, create_graph=True)
            (bend,) = grad(pull.square().sum() / 2, output, retain_graph=True)
            # Along a unit vector, since the gradient's fourth power could overflow.
            slope = norm(pull)
            curvature = (real(pull) / slope * real(bend) / slope).sum().item()
            if curvature > 0 and (drop := slope / curvature * slope / 2) < 1.1 * value:
                errors = real(pull) / curvature
                size = size_of(errors.reshape(len(errors), -1))
                rms, variation = size_of(output)
                if size.rms > ORDINARY * (variation or rms):
                    distant.append((drop, size))
    explained = sum(drop for drop, _ in distant) > 0.9 * value
    return max(distant, key=itemgetter(0))[1] if explained else None


def too_far(evidence: Evidence) -> Finding | None:
    """Report targets whose offset or size the weights would have to make."""
    run = evidence.start
    # A last layer alone is as stable at any distance.
    if run.errors is None or len(run.heads) == len(run.depths):
        return None
    rms, variation = run.errors
    offset = rms / max(variation or rms, 1.0)
    if offset <= TARGET_OFFSET.warning and rms <= TARGET_DISTANCE.warning:
        return None
    head = max(run.heads, key=lambda call: call.size.rms)
    fix = "standardize the targets, and undo that on the predictions."
    if ORDINARY * head.size.rms > rms:  # It is the outputs that are far away.
        if not (bias := large_bias(head, evidence)):
            return None
        if offset > ORDINARY:
            fix = f"start {bias} at the targets' mean."
    varies = (
        "" if variation is None else f", and that distance varies by {variation:.2g}"
    )
    message = f"The targets lie {rms:.2g} from the outputs{varies}."
    severity = severity_of(offset > TARGET_OFFSET.error or rms > TARGET_DISTANCE.error)
    chapter = "heads-and-adapters"
    return Finding("output-scale", severity, head.module, message, rms, 1, fix, chapter)
