"""The record of one call, and what torch's functions do to a signal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import torch
from torch import Tensor

from initlab.tracing.saturation import BOUNDED
from initlab.tracing.sizes import Size, norm, real

RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
DROPOUT = {"dropout", "dropout1d", "dropout2d", "dropout3d"}
# These read a weight's type or shape and ignore its values.
CASTS = {"to", "type_as", "view_as", "reshape_as", "expand_as", "new_tensor"}
GAINS = {"mul", "rmul", "imul", "addcmul"}
ARITHMETIC = {*GAINS, "add", "radd", "iadd", "sub", "rsub", "div", "truediv", "lerp"}
# These use a weight entry by entry, so it has no fan-in whatever its shape.
ENTRYWISE = {
    *ARITHMETIC,
    *("pow", "where", "masked_fill", "cat", "concat", "stack"),
    *("layer_norm", "rms_norm"),
}
# These remove from each unit its mean over the batch or the positions.
CENTRING = {"batch_norm", "instance_norm"}
MEANS = {"mean", "var_mean", "std_mean"}  # With these it may be done by hand.
# These move a tensor's entries, or pick some, and change none.
REARRANGING = {
    *("T", "mT", "t", "transpose", "permute", "movedim", "swapaxes", "getitem"),
    *("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("select", "contiguous"),
}
ACTIVATIONS = {
    *BOUNDED,
    *("relu", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "sin"),
    *("softplus", "hardswish", "glu"),
}
# Over the batch, gradients that do not cancel sum to about their norm.
CANCELLED = 0.02


@dataclass(slots=True, eq=False)
class Call:
    """What one operation or module produced, and the gradient that came back to it.

    Attributes:
        module: The name of the innermost module that was running.
        operation: The torch function's name, or the module's class name.
        size: The size of the result.
        shape: Its shape.
        weights: The parameters that the call used, directly or transformed. Those
            behind its weight come before its bias.
        direct: Whether its weight is a parameter as it stands, or a view of one.
        both_signs: Whether a weight that is not direct was seen to have both signs.
        scattered: Whether it was seen to have more spread than mean.
        fan_in: How many inputs a weight matrix sums, or 0 if there is none.
        unit_axis: The axis of the result along which that matrix's units lie.
        source: The size of the signal that the weights acted on.
        typical: That signal's median variation by feature, if it is uneven raw data.
        saturated: The share of a bounded function's outputs where it is flat.
        centred: Whether a normalization then removed each unit's mean.
        averaged: Whether its mean was taken. The gradient then shows if it was removed.
        gradient: The norm of the gradient at the result, if any arrived.
        fixed: For a table, the positions at which all examples look up the same row.
        telling: The norm of the gradient at the other positions.
        node: The result's place in the autograd graph.
        units: A few of each unit's values, kept only if two units agree on them.
        unit_gradients: A sketch of each unit's gradient, if two may agree there too.
        sequence: A recurrent layer's input, with time first.
        steps: The gradient's norm at each of its time steps.
    """

    module: str
    operation: str
    size: Size
    shape: torch.Size
    weights: tuple[str, ...] = ()
    direct: bool = False
    both_signs: bool = False
    scattered: bool = False
    fan_in: int = 0
    unit_axis: int = -1
    source: Size | None = None
    typical: float | None = None
    saturated: float = 0.0
    centred: bool = False
    averaged: bool = False
    gradient: float | None = None
    fixed: Tensor | None = None
    telling: float = 0.0
    node: object = None
    units: Tensor | None = None
    unit_gradients: Tensor | None = None
    sequence: Tensor | None = None
    steps: list[float] = field(default_factory=list)

    @property
    def spread(self) -> float:
        """The variation across examples, or the whole size if that is unknown."""
        return self.size.rms if self.size.variation is None else self.size.variation

    def receive(self, index: int, gradients: Sequence[Tensor | None]) -> None:
        """Take in the gradient of a result, from among those that reach its node."""
        if (gradient := gradients[index]) is None:
            return
        self.gradient = math.hypot(self.gradient or 0.0, norm(gradient))
        if self.averaged and self.fan_in and gradient.dim() > 1:
            totals = _units_last(real(gradient), self.unit_axis).flatten(0, -2).sum(0)
            self.centred |= norm(totals) < CANCELLED * self.gradient
        if self.fixed is not None and gradient.shape == self.shape:
            self.telling = norm(gradient[:, ~self.fixed])
        if self.units is not None and self.unit_gradients is None:
            by_unit = _units_last(real(gradient), self.unit_axis)
            if by_unit.shape[-1] == len(self.units) and _repeats(by_unit):
                self.unit_gradients = _sketch(by_unit)

    def receive_steps(self, time_axis: int, gradient: Tensor | None) -> None:
        """Take in the gradient of a recurrent layer's input."""
        if gradient is not None:
            by_step = real(gradient).movedim(time_axis, 0).flatten(1)
            self.steps = by_step.cpu().double().norm(dim=1).tolist()

    def look_at_computed_weight(self, weight: Tensor) -> None:
        """Note from its first rows what its parameters alone would not show."""
        rows = real(weight.detach()[:4])
        self.both_signs = bool(rows.min() < 0 < rows.max())
        self.scattered = bool(rows.std(correction=0) > rows.mean().abs())

    def look_for_fixed_rows(self, indices: Tensor) -> None:
        """Note where a table's indices never vary, as at a class token."""
        rows = indices.dim() in (1, 2) and indices.shape == self.shape[: indices.dim()]
        if rows and len(indices) > 1:
            fixed = (indices == indices[0]).all(0)
            self.fixed = fixed if fixed.any() else None

    def look_for_equal_units(self, result: Tensor, unit_axis: int) -> None:
        """Keep a few values of each unit, if they are the same for any two."""
        by_unit = _units_last(result, unit_axis)
        if by_unit.dim() and self.size.rms == 0:
            self.units = torch.zeros(by_unit.shape[-1], 1, device="cpu")
        elif by_unit.dim() and _repeats(by_unit):
            rows = real(by_unit).reshape(-1, by_unit.shape[-1])
            sample = rows[:: 1 + len(rows) // 6].T
            if len(set(map(tuple, sample.tolist()))) < len(sample):
                self.units = sample.to("cpu", copy=True)


def _units_last(tensor: Tensor, axis: int) -> Tensor:
    return tensor.movedim(axis, -1) if -tensor.dim() <= axis < -1 else tensor


def _repeats(by_unit: Tensor) -> bool:
    """Say whether two units agree at the first place, which is quick to see."""
    first = by_unit[(0,) * (by_unit.dim() - 1)].tolist()
    return len(set(first)) < len(first)


def _sketch(by_unit: Tensor) -> Tensor:
    """Mix all the places into four, since a gradient may be zero at most of them."""
    rows = by_unit.reshape(-1, by_unit.shape[-1])
    with torch.autocast(rows.device.type, enabled=False):
        return (_mixing(len(rows)).to(rows) @ rows).T.cpu()


@lru_cache(maxsize=4)
def _mixing(rows: int) -> Tensor:
    generator = torch.Generator().manual_seed(1)
    return torch.randn(4, rows, generator=generator, device="cpu")


def layout(
    operation: str, weight: Tensor, signal: Tensor, leads: bool
) -> tuple[int, int]:
    """Return how many inputs a unit sums, and the axis of the result with the units.

    A table look-up has one input, and a weight that is no matrix has none.

    Args:
        operation: The function's name.
        weight: Its weight.
        signal: What that acts on.
        leads: Whether the weight is the first operand, as in ``weight @ signal``.
    """
    if weight.dim() < 2 or operation in ENTRYWISE or signal.dim() == 0:
        return 0, -1
    if not (signal.is_floating_point() or signal.is_complex()):
        return 1, -1
    if operation.startswith("conv"):
        units = weight.shape[1 if "transpose" in operation else 0]
        return weight.numel() // units, 1 - weight.dim()
    if leads and operation in ("matmul", "mm", "bmm") and signal.dim() > 1:
        return weight.shape[-1], -2
    return signal.shape[-1], -1
