"""Run passes until one needs no correction, then write the factors into the model."""

import math
from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from initlab.calibration.inventory import Inventory
from initlab.calibration.moments import same_for_all_examples
from initlab.calibration.result import Calibration, CalibrationError, Change, Skip
from initlab.calibration.sharing import Sharing
from initlab.calibration.sweep import ZERO, GraphNeeded, Layer, NotFinite, Sweep
from initlab.guards import (
    Parts,
    check_batch,
    collector_paused,
    parts_of,
    tensors_in,
)
from initlab.parallel import in_one_piece
from initlab.snapshots import Snapshot, borrowed, memory
from initlab.tracing.sizes import measurable, norm

MOST_PASSES = 30
Steps = list[tuple[Hashable, Layer]]


@collector_paused()
def calibrate_(model: nn.Module, /, *args: Any, **kwargs: Any) -> Calibration:
    """Rescale weights in place so that each layer's output has unit variance.

    This is LSUV (Mishkin and Matas, 2016) without its orthogonal first step. One
    forward pass finds every factor, in execution order, and a second verifies them.

    A layer is any product of a weight and a signal: a linear map, a convolution, an
    embedding, a projection inside attention, or a raw ``x @ weight``. Its variance
    is ``output.var()`` over the whole batch, bias included, and ends within 0.1% of
    one (0.2% in float16, 1.6% in bfloat16). The model runs in the mode it is in, so
    call this in training mode. Biases, buffers, gradients, the batch and the random
    generators are left as they were.

    Trained weights are rescaled like any others, so freeze a pretrained part first,
    with any table that is added to its embedding. Freeze too a layer whose output
    should stay small, such as a flow's log-scale, a spatial transformer's head or the
    ``linear`` in ``sin(30 * linear(x))``. Then check the result with :func:`diagnose`.
    Even so, gated blocks with no normalization can blow up on the next batch.

    * A layer **written by hand** includes its bias, as in ``x @ w / 8 + b``. A fixed
      factor belongs to it if it precedes that bias, if the module that owns the
      weight returns the result, or if it is the root of 1 / fan_in or 2 / fan_in and
      an activation other than softmax comes next.
    * **Frozen** and **all-zero** weights are kept. So are the layers that a zero
      weight or gain cuts off, normalization layers, fused recurrent layers such
      as ``nn.LSTM``, and layers inside ``vmap``.
    * If a **bias** alone has a variance of one or more, the product is given unit
      variance by itself, and the change says so.
    * A **parametrized** weight is rescaled through a parameter that it is
      proportional to, such as weight norm's length. Spectral norm has none.
    * A layer that **generates** another's weight, as in a hypernetwork or
      ``F.linear(x, w[rows])``, is kept. Finding one costs a further pass.
    * A **reused** layer is calibrated at its first call. If a later call's variance
      is then beyond a factor of 100 from one, further passes bring the geometric
      mean over its calls to within 2% of one. So they do if the first call reads a
      learned state. Calls that owe nothing to the batch are left out of that mean.
    * **Slices** of one matrix get a factor each, or one for all if they overlap.
    * A **codebook**, which is compared with the signal and then looked up, is given
      unit variance over all its rows, since its scale decides which are picked.
    * An embedding **tied** to an output layer stays tied, and that layer's variance
      is brought to within 2% of one, which may take further passes. Other
      embeddings of its width, such as positions, are given its size.

    Args:
        model: The model to change.
        *args: A representative batch, as in ``model(*args, **kwargs)``.
        **kwargs: Keyword arguments for that call.

    Returns:
        What was changed and by how much, and what was skipped and why.

    Raises:
        CalibrationError: If a value is not finite, the signal dies, or the factors
            do not settle. After this or any other error the model is exactly as it
            was.
        TypeError: If ``model`` is not a module.
        ValueError: If the model is lazy, on the meta device, or sharded or replicated
            over processes, if the batch is empty, or inside ``parametrize.cached()``.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
        >>> x = torch.randn(64, 8)
        >>> [change.name for change in calibrate_(model, x).changed]
        ['0.weight', '2.weight']
        >>> round(model(x).var().item(), 2)
        1.0
    """
    parts = parts_of(model)
    check_batch(args, kwargs)
    _check_batch_has_signal(tensors_in((args, kwargs)))
    with in_one_piece(parts):
        snapshot = Snapshot(parts, (args, kwargs))
        try:
            with suppress(GraphNeeded):
                return _calibrate(parts, (args, kwargs), snapshot, graph=False)
            snapshot.restore()
            return _calibrate(parts, (args, kwargs), snapshot, graph=True)
        except BaseException:
            snapshot.restore()
            raise


@torch.no_grad()
def _calibrate(
    parts: Parts, batch: Any, snapshot: Snapshot, graph: bool
) -> Calibration:
    inventory, sharing = Inventory(parts), Sharing()
    steps: Steps = []
    ends = None
    for passes in range(1, MOST_PASSES + 1):
        sweep = Sweep(inventory, sharing.held, ends, graph)
        snapshot.hide_gradients()
        overflow = None
        try:
            _run(parts.modules[""], batch, sweep)
        except NotFinite as error:
            overflow = error
        joined = inventory.overlapping([one.handle for one in sweep.layers.values()])
        if sweep.generators or joined:
            inventory.generators |= sweep.generators
            inventory.undivided |= joined
            snapshot.restore()
            sharing, steps, ends = Sharing(), [], None
            continue
        for key, _ in steps:
            # Ever larger factors end in zeros if the model divides by their norm.
            if (layer := sweep.layers.get(key)) and layer.reason == ZERO:
                raise _unsettled(layer, passes)
        sharing.adjust(sweep.layers)
        # A reused layer may overflow at the factor that suits its first call.
        if overflow and (not sharing.moved or passes == MOST_PASSES):
            raise overflow
        due = [(key, layer) for key, layer in sweep.layers.items() if layer.factor != 1]
        cached = _cached_weights(inventory, sweep) if steps or due else []
        # Every pass starts from the same buffers and draws the same dropout masks.
        # A weight that only products have read is still as the last pass left it.
        intact = {memory(one.handle) for one in sweep.layers.values()} - sweep.touched
        snapshot.restore(keep=intact)
        undone = [step for step in steps if memory(step[1].handle) not in intact]
        for _, layer in undone + due:
            layer.handle.mul_(layer.factor)
        steps, ends = steps + due, sweep.endings.lengths
        if not due:
            _check_finite((dict(steps) | sweep.layers).values())
            for module, name, weight in cached:
                setattr(module, name, weight)
            return _account(inventory, sweep, sharing, steps, passes)
    raise _unsettled(due[0][1], MOST_PASSES)


def _unsettled(layer: Layer, passes: int) -> CalibrationError:
    return CalibrationError(
        f"the factor for {layer.name} did not settle in {passes} forward passes: the "
        "model may reset or constrain that weight as it runs (then freeze it), or may "
        "not give the same result twice from the same random state"
    )


def _run(model: nn.Module, batch: Any, sweep: Sweep) -> None:
    with (
        torch.set_grad_enabled(sweep.graph),
        borrowed(batch) as (args, kwargs),
        sweep.watching(),
    ):
        output = model(*args, **kwargs)
    # A starved layer is harmless if the signal goes round it, as in a residual block.
    if sweep.first_starved is not None and not sweep.met_zero_weight:
        outputs = [tensor for tensor in tensors_in(output) if measurable(tensor)]
        if outputs and all(map(same_for_all_examples, outputs)):
            raise CalibrationError(
                f"the signal dies before {sweep.first_starved}: the model gives "
                "every example the same output, which no factor can mend"
            )


def _check_batch_has_signal(tensors: list[Tensor]) -> None:
    if tensors and all(measurable(t) and not t.any() for t in tensors):
        raise CalibrationError("the batch is all zero: pass examples of real inputs")


def _check_finite(layers: Iterable[Layer]) -> None:
    # The verifying pass has not read the rows of a table that the batch does not use.
    for layer in layers:
        if any(layer.lookups) and not math.isfinite(norm(layer.handle)):
            raise CalibrationError(
                f"cannot calibrate {layer.name}: some of its rows would not be finite "
                f"in {layer.handle.dtype}"
            )


def _cached_weights(
    inventory: Inventory, sweep: Sweep
) -> list[tuple[nn.Module, str, Tensor]]:
    """List the weights that a module computes and then keeps as an attribute.

    The older weight_norm and pruning do so, and would show a stale ``weight``.
    """
    values = ((m, name, vars(m).get(name)) for m, name in inventory.attributes)
    return [
        (module, name, value)
        for module, name, value in values
        if value is not None and (origin := sweep.origins.of(value)) and origin.handles
    ]


def _slice_of(parameter: Tensor, part: Tensor) -> str:
    whole_rows = part.stride() == parameter.stride() and (
        part.shape[1:] == parameter.shape[1:]
    )
    if not whole_rows:
        return "one slice of the parameter"
    start = (part.storage_offset() - parameter.storage_offset()) // part.stride(0)
    return f"rows {start} to {start + len(part) - 1}"


def _account(
    inventory: Inventory, sweep: Sweep, sharing: Sharing, steps: Steps, passes: int
) -> Calibration:
    factors: dict[Hashable, float] = {}
    for key, layer in steps:
        factors[key] = factors.get(key, 1.0) * layer.factor
    changed, skipped, listed = [], [], set()
    # A layer may have been rescaled and then gone unused, as routing changed.
    for key, layer in (dict(steps) | sweep.layers).items():
        parameter = inventory.parameter_of(layer.handle)
        listed.add(parameter.data_ptr())
        part = "" if parameter is layer.handle else _slice_of(parameter, layer.handle)
        if key in factors:
            note = "; ".join(filter(None, [part, layer.aim, sharing.note(key, layer)]))
            variances = tuple(use.variance for use in layer.uses if key in sweep.layers)
            changed.append(Change(layer.name, factors[key], variances, note))
        else:
            skipped.append(Skip(layer.name, f"{part}: " * bool(part) + layer.reason))
    named = {layer.name for layer in (dict(steps) | sweep.layers).values()}
    for parameter in inventory.parameters:
        name = inventory.names[id(parameter)]
        if name in named or id(parameter) in sweep.endings.biases:
            continue
        if inventory.is_frozen(parameter):
            reason = "it is frozen"
        elif measurable(parameter) and parameter.data_ptr() in listed:
            reason = "it shares its memory with a weight listed here, and follows it"
        else:
            unseen = "no layer was seen to use it on this batch (TorchScript is hidden)"
            reason = sweep.reasons.get(id(parameter), unseen)
        skipped.append(Skip(name, reason))
    return Calibration(tuple(changed), tuple(skipped), passes)
