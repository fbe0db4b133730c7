"""Tell a zero that will wake from one that will not."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from initlab.diagnosis.dormant import wake, zero_units
from initlab.diagnosis.evidence import Evidence, Pass
from initlab.diagnosis.probe import Probe
from initlab.diagnosis.thresholds import NEGLIGIBLE
from initlab.guards import map_tensors, tensors_in
from initlab.tracing import measurable, norm

NUDGE = 0.01


def gather(probe: Probe) -> Evidence:
    """Measure a model. The caller must restore it afterwards.

    A zero that blocks the gradient for one step looks like one that blocks it for
    ever. To tell them apart, move what does have a gradient and look again.
    """
    parameters, norms = probe.parts.parameters, probe.norms
    trainable = {n: p for n, p in parameters.items() if p.requires_grad and p.numel()}
    # A bias can lack a gradient for a harmless reason, such as a norm after it.
    matrices = [name for name, p in trainable.items() if p.dim() > 1]
    inputs = tensors_in(probe.batch)
    start, fresh = probe.watch(trainable)
    alone = None if start.faint is None else probe.watch_one(start.faint, trainable)
    woken, seen, steps = start, dict(start.gradients), 0
    dormant = zero_units(start, trainable)
    wake(dormant, fresh)
    first = next((c.weights for c in start.calls if trainable.keys() & c.weights), ())
    while (
        fresh
        and (dormant or any(seen[name] == 0 for name in matrices))
        and all(math.isfinite(size or 0) for size in seen.values())
    ):
        left_zero = any(name in fresh and norms[name] == 0 for name in matrices)
        _nudge(parameters, fresh)
        if not start.blind:  # Or else zeros in the batch may be the very fault.
            probe.batch = map_tensors(_filled, probe.batch)
        fresh.clear()
        steps += 1
        waiting = {n: p for n, p in trainable.items() if not seen[n] or n in dormant}
        if left_zero and _blocked(woken):
            # The first weight and the vectors draw the gradient through every layer.
            pulling = {n: p for n, p in trainable.items() if p.dim() < 2 or n in first}
            woken, fresh = probe.watch(waiting | pulling)
        else:
            fresh = probe.gradients(waiting)
        stirred = wake(dormant, fresh)
        fresh = {n: g for n, g in fresh.items() if not seen[n] or n in stirred}
        seen |= {name: norm(gradient) for name, gradient in fresh.items()}
    buffers = {name: b for name, b in probe.parts.buffers.items() if measurable(b)}
    woken = replace(woken, gradients=seen)
    inputs = [t.transpose(0, 1) if _has_time_first(t, start) else t for t in inputs]
    varied = _varied(inputs, start)
    return Evidence(
        start, woken, steps, dormant, parameters, buffers, norms, inputs, varied, alone
    )


def _blocked(run: Pass) -> bool:
    """Say whether a zero hid the body's gradient, or that of units that look equal."""
    body = [call for call, depth in run.depths.items() if depth]
    suspects = [call for call in run.products if call.units is not None]
    return not any(c.gradient for c in body) or any(c.gradient == 0 for c in suspects)


def _nudge(parameters: dict[str, Tensor], gradients: dict[str, Tensor]) -> None:
    for name, gradient in gradients.items():
        # Along the gradient, as training would: random noise would break symmetry.
        values = parameters[name].data
        rows = len(values) if values.dim() > 1 else values.numel()
        if 1e-30 < (length := norm(gradient)) < math.inf:
            values.sub_(gradient / length, alpha=NUDGE * math.sqrt(rows))


def _filled(argument: Tensor) -> Tensor:
    """Fill an argument that is all zero, as a first hidden state is soon filled."""
    if not measurable(argument) or norm(argument):
        return argument
    # Not with noise: it may hold flags, which must stay valid.
    return torch.ones_like(argument, requires_grad=argument.requires_grad)


def _has_time_first(tensor: Tensor, run: Pass) -> bool:
    return not tensor.is_nested and tensor.shape[:2] in run.time_first


def _varied(inputs: list[Tensor], run: Pass) -> bool:
    dense = [t for t in inputs if t.layout == torch.strided and not t.is_nested]
    if not dense:  # The examples are in some other form, so the signals must tell.
        seen = [call.source and call.source.variation for call in run.products]
        return {*seen} != {0}
    differing = [tensor for tensor in dense if _rows_differ(tensor)]
    examples = dense[0].shape[:1]
    if examples.numel() == 1 or any(t.shape[:1] == examples for t in differing):
        return bool(differing)
    # Rows of another number are no examples if no weight sees them, as in a mask.
    sources = [call.source for call in run.calls if call.source]
    unheard = all((size.variation or 0.0) <= NEGLIGIBLE * size.rms for size in sources)
    return bool(differing) and not (sources and unheard)


def _rows_differ(tensor: Tensor) -> bool:
    return tensor.dim() > 0 and not tensor.equal(tensor[:1].expand_as(tensor))
