"""What a model's outputs say about its first loss."""

import math
from typing import NamedTuple

from torch import Tensor

from initlab.diagnosis.thresholds import CLOSE_FIT, ORDINARY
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
    return _unshifted(centred).abs().amax(1).mean().item()


def _unshifted(scores: Tensor) -> Tensor:
    """Remove the shift of all of an example's scores, which softmax ignores."""
    several = scores.dim() > 1 and scores.shape[-1] > 1
    return scores - scores.mean(-1, keepdim=True) if several else scores


class Growth(NamedTuple):
    """How the loss would change if the outputs were scaled up, relative to its value.

    Attributes:
        degree: The power of the output with which it grows, by Euler's identity. For
            large, wrong outputs that is two under a squared error and one under
            cross-entropy.
        stake: The same with no cancelling between entries. A loss that is flat in
            its outputs has little.
        shares: Each output's part of the degree.
        proportional: Whether the loss is large, and every example's part of it would
            shrink in step with the outputs.
        close: Whether the errors are small beside the outputs, over most entries.
    """

    degree: float
    stake: float
    shares: list[float]
    proportional: bool
    close: bool


def growth(loss: Tensor, scores: list[tuple[Tensor, Tensor]]) -> Growth | None:
    """Measure a loss, given each output that it uses and the gradient there."""
    if not scores or not (value := loss.item()):
        return None
    shares, stake, even_stake = [], 0.0, 0.0
    by_example: dict[int, Tensor] = {}
    for output, gradient in scores:
        values, pull = real(output), real(gradient)
        rows = (values * pull).reshape(len(values), -1).nansum(1).cpu() / value
        by_example[len(rows)] = by_example.get(len(rows), 0) + rows
        shares.append(rows.sum().item())
        unmasked = values.where(values > MASKED, 0)
        stakes = (_unshifted(unmasked) * pull).abs_()
        stake += (own := stakes.nansum().item())
        # An exponential loss has a high stake too, but in its few worst entries.
        if own > abs(value) and 4 * stakes.numel() * stakes.nanmedian().item() > own:
            even_stake += own
    degree, gross = sum(shares), sum(r.abs().sum().item() for r in by_example.values())
    proportional = value > ORDINARY and 0.9 < degree and gross < 1.1
    close = even_stake > CLOSE_FIT * value > 0
    return Growth(degree, stake / abs(value), shares, proportional, close)
