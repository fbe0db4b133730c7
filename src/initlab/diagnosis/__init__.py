"""Say whether a model's start will train, and if not, why."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from initlab.diagnosis.bystanders import bystanders_kept
from initlab.diagnosis.evidence import Evidence
from initlab.diagnosis.keeping import GraphCarried, Keeper
from initlab.diagnosis.objective import Loss
from initlab.diagnosis.probe import Probe
from initlab.diagnosis.report import Finding, Layer, Report
from initlab.diagnosis.verdict import judge
from initlab.diagnosis.waking import gather
from initlab.guards import Parts, check_batch, collector_paused, parts_of
from initlab.parallel import in_one_piece
from initlab.snapshots import preserved

__all__ = ["Finding", "Layer", "Report", "diagnose"]
SEED = 0x1A17  # Unusual, so that our draws do not repeat those behind the user's data.


@collector_paused()
def diagnose(
    model: nn.Module,
    /,
    *args: Any,
    loss: Callable[[Any], Tensor] | None = None,
    **kwargs: Any,
) -> Report:
    """Run ``model(*args, **kwargs)`` forward and backward, and judge its start.

    The model runs in training mode with gradients on, however it was handed over.
    The noise of dropout and sampling is left out, since it would pass for signal.
    Afterwards its parameters, buffers, ``.grad``, modes and hooks, the inputs and the
    random generators are as they were, even if the model raised. So are the buffers of
    any module that ``loss`` calls.

    Args:
        model: Any module, on any device.
        *args: A batch of real examples. A few dozen are enough. They lie along the
            first axis, or the second where a layer has ``batch_first=False``.
        loss: Maps the model's output to a scalar. Without it, every floating-point
            output is given a standard normal gradient. The real loss makes the
            verdict surer: it shows how much harm large outputs do, whether a trained
            model has earned them, how far off the targets lie, and which time steps a
            task needs. It may be called more than once. A model that returns nothing
            but a loss from ``torch.nn.functional`` needs none.
        **kwargs: Further arguments for the model.

    Returns:
        A report, whose ``ok`` is false exactly when some finding is an error.

    Raises:
        TypeError: If ``model`` is not a module.
        ValueError: If a parameter is lazy or on the meta device, the model is sharded
            or replicated over processes, the batch is empty, the output holds no
            floating-point tensor, ``loss`` gives no scalar, or
            ``parametrize.cached()`` is in force.

    Example:
        >>> report = diagnose(nn.Linear(8, 2), torch.randn(32, 8))
        >>> assert report.ok, report
    """
    parts = parts_of(model)
    check_batch(args, kwargs)
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function of the output, not {type(loss)}")
    with suppress(GraphCarried):
        return judge(_measure(parts, (args, kwargs), loss, keep_graphs=False))
    return judge(_measure(parts, (args, kwargs), loss, keep_graphs=True))


def _measure(
    parts: Parts, batch: Any, loss: Loss | None, keep_graphs: bool
) -> Evidence:
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.set_detect_anomaly(False),
        in_one_piece(parts),
        preserved(parts, batch) as snapshot,
        nullcontext() if loss is None else bystanders_kept(parts),
    ):
        snapshot.reseed(SEED)
        return gather(Probe(parts, batch, loss, Keeper(keep_graphs)))
