"""Where a backward pass starts: at a loss, or at outputs with a random gradient."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from initlab.diagnosis.graph import nodes_behind
from initlab.diagnosis.keeping import Keeper
from initlab.guards import tensors_in
from initlab.tracing import Recorder, measurable

Loss = Callable[[Any], Tensor]


class Objective(NamedTuple):
    """One loss, or else outputs that are each to be given a random gradient."""

    ends: list[Tensor]
    is_loss: bool

    def gradients(
        self, wanted: dict[str, Tensor], keeper: Keeper, also: Sequence[Tensor] = ()
    ) -> tuple[dict[str, Tensor | None], Sequence[Tensor | None]]:
        """Return the gradients of some parameters, and of some other tensors."""
        ends = [end for end in self.ends if end.requires_grad]
        if not ends or not wanted:
            return dict.fromkeys(wanted), ()
        # A scalar, because giving autograd a gradient makes it import all of SymPy.
        scalars = ends if self.is_loss else [*map(_random_projection, ends)]
        sources = [*wanted.values(), *also]
        gradients = torch.autograd.grad(
            scalars, sources, retain_graph=keeper.must_keep(ends), allow_unused=True
        )
        return dict(zip(wanted, gradients, strict=False)), gradients[len(wanted) :]


def plain_objective(output: object, loss: Loss | None) -> Objective:
    """Apply the loss if there is one, and raise if that leaves nothing to judge."""
    tensors = float_tensors(output)
    if not tensors and any(t.numel() == 0 for t in tensors_in(output)):
        raise ValueError(
            "the model's output is empty: pass a batch that holds examples"
        )
    if loss is None:
        if not tensors:
            raise ValueError(
                f"the model's output ({type(output).__name__}) holds no floating-"
                "point tensor, nested and sparse ones apart: return scores, or pass a "
                "loss that finds them"
            )
        return Objective(tensors, False)
    value: object = loss(output)
    if not isinstance(value, Tensor):
        raise ValueError(f"loss must return a tensor, not {type(value).__name__}")
    if value.numel() != 1 or not value.is_floating_point():
        got = f"{value.dtype} of shape {tuple(value.shape)}"
        raise ValueError(f"loss must return one floating-point number, not {got}")
    if not value.requires_grad and any(tensor.requires_grad for tensor in tensors):
        raise ValueError("loss returned a tensor that is detached from the output")
    return Objective([value], True)


def recorded_objective(
    output: object, loss: Loss | None, recorder: Recorder
) -> tuple[Objective, list[Tensor]]:
    """Return the objective less its penalties, and the outputs that are to be judged.

    If the model returns the loss and not its predictions, they take its place.
    """
    returned = recorder.penalties.without(float_tensors(output))
    live = [tensor for tensor in returned if tensor.requires_grad]
    if loss is None and returned:
        one_number = [tensor.numel() for tensor in live] == [1]
        if one_number and (judged := _with_predictions(returned, recorder)):
            return Objective(live, True), judged
        return Objective(returned, False), returned
    judged = _with_predictions(returned, recorder)
    with recorder.penalties.watching():
        return plain_objective(output, loss), judged or returned


def float_tensors(output: object) -> list[Tensor]:
    """List the tensors of an output that can be measured."""
    return [tensor for tensor in tensors_in(output) if measurable(tensor)]


def _with_predictions(returned: list[Tensor], recorder: Recorder) -> list[Tensor]:
    """Swap a model's own losses for what they score, if it does not return that."""
    others = [t for t in returned if id(t) not in recorder.losses.results]
    if len(others) == len(returned):
        return []
    predictions = [*recorder.losses.predictions.values()]
    scored = nodes_behind(tensor.grad_fn for tensor in predictions)
    shown = nodes_behind(t.grad_fn for t in others if t.grad_fn in scored)
    last = next((call.node for call in reversed(recorder.calls) if call.fan_in), None)
    # A loss that leaves out the last layer is a side term, as a codebook's is.
    if last not in scored or last in shown:
        return []
    return predictions + others


def _random_projection(end: Tensor) -> Tensor:
    # Random, because the sum of a normalized output is constant and has no gradient.
    gradient = torch.randn_like(end)
    # Half precision needs room for the sums over the batch.
    if end.dtype == torch.float16:
        gradient /= 16
    return (end * gradient).sum().real
