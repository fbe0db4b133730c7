"""What a model's outputs say about its first loss."""

import math

from torch import Tensor

from initlab.tracing.sizes import MASKED, norm, real


def only_masked(output: Tensor) -> bool:
    """Say whether the entries that are not finite are all minus infinity."""
    return bool((real(output) < math.inf).all())


def peak(output: Tensor, may_be_masked: bool) -> float:
    """Return how far an example's largest output typically lies from the mean."""
    values = real(output)
    rows = values.reshape(-1, values.shape[-1] if values.dim() > 1 else 1)
    rows = rows[:: 2 * (len(rows) // 128) + 1]
    if may_be_masked and not norm(rows) < -MASKED:
        rows = rows.where(rows > MASKED, 0)
    centred = rows - rows.mean(0) if len(rows) > 1 else rows
    if rows.shape[1] > 1:  # Softmax ignores a shift of all of an example's scores.
        centred = centred - centred.mean(1, keepdim=True)
    return centred.abs().amax(1).mean().item()


def degree(loss: Tensor, scores: list[tuple[Tensor, Tensor]]) -> float | None:
    """Return the power of the output with which the loss grows, by Euler's identity.

    For large outputs it is two under a squared error and one under cross-entropy.

    Args:
        loss: The value of the loss.
        scores: Each output that the loss uses, with its gradient.
    """
    slope = sum(
        (real(out) * real(gradient)).nansum().item() for out, gradient in scores
    )
    return slope / loss.item() if scores and loss.item() else None
