"""One forward pass that settles each layer's factor before the next layer runs."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from initlab.calibration import products
from initlab.calibration.endings import Endings, Unfinished
from initlab.calibration.generated import Results
from initlab.calibration.inventory import Inventory
from initlab.calibration.moments import (
    factor_for,
    mean_square,
    same_for_all_examples,
    tolerance,
    unit_factor,
    variance,
)
from initlab.calibration.products import Product
from initlab.calibration.result import CalibrationError
from initlab.guards import mapped, opaque, tensors_in
from initlab.snapshots import memory
from initlab.tracing import Interceptor, unwatched
from initlab.tracing.calls import CASTS, DROPOUT, GAINS

ZERO = "its layer's weight is all zero, which is taken to be deliberate"
STARVED = "no signal that varies reaches it on this batch"
FIXED = (
    "its layer's weight was not seen to be proportional to it, as under spectral norm "
    "or when it is joined to another parameter"
)
GENERATES = "its result is another layer's weight, which unit variance would not suit"
MAPPED = "its layer runs inside vmap, where no variance can be read"
INDIRECT = "another parameter sets its layer's scale"
INPUT = "it is the input of a layer, and not its weight"
CROWDED = "its bias alone has a variance of one or more; the product's own is one"
CODEBOOK = "a codebook, whose scale picks its rows; the whole has variance one"
AT_TARGET = "its output already has unit variance"
_LARGEST = torch.finfo(torch.float32).max
_NEED_A_GRAPH = (
    *(torch.autograd.grad, torch.autograd.backward, Tensor.backward),
    *(Tensor.register_hook, Tensor.retain_grad),
)


class NotFinite(CalibrationError):
    """A pass met a NaN or an infinity, which other factors may yet avoid."""


class GraphNeeded(BaseException):  # No Exception, which the model might catch.
    """The model takes or hooks a gradient as it runs, and this pass builds no graph."""


class Use(NamedTuple):
    """One call of a layer.

    Attributes:
        variance: That of its output.
        lookup: Whether it took rows from a table.
        learned: Whether its input owes nothing to the batch, as a first state does.
    """

    variance: float
    lookup: bool
    learned: bool


@dataclass(slots=True)
class Layer:
    """What one pass learned about one handle.

    Attributes:
        handle: The parameter, or slice of one, that sets the layer's scale.
        name: The name of that parameter.
        held: Whether its factor is chosen between passes, and not in this one.
        factor: What the handle must still be multiplied by.
        uses: Its calls since the factor was settled.
        reason: Why no factor has been settled, if none has.
        aim: What has unit variance if the output cannot: ``CROWDED`` or ``CODEBOOK``.
    """

    handle: Tensor
    name: str
    held: bool
    factor: float = 1.0
    uses: list[Use] = field(default_factory=list)
    reason: str = STARVED
    aim: str = ""

    @property
    def lookups(self) -> list[bool]:
        """For each use, whether it took rows from a table."""
        return [use.lookup for use in self.uses]


class Sweep(Interceptor):
    """Intercept each product of a weight and a signal, and return it calibrated.

    No parameter is written to: the factors are only collected in ``layers``.

    Args:
        inventory: The model's tensors.
        held: The places of handles whose factor is chosen between passes.
        ends: Where the last pass found layers to end. The first pass has None, and
            expects few layers to be on target.
        graph: Whether the pass runs with gradients on.
    """

    def __init__(
        self,
        inventory: Inventory,
        held: set[Hashable],
        ends: dict[Hashable, int] | None,
        graph: bool,
    ) -> None:
        super().__init__(inventory.custom_layers)
        self.origins = inventory.origins.copy()
        self.layers: dict[Hashable, Layer] = {}
        self.reasons: dict[int, str] = {}  # By id, for parameters that are no handle.
        self.touched: set[int] = set()  # Memory that the model may have written to.
        self.generators: set[Hashable] = set()  # Layers that should have been left.
        self.endings = Endings(inventory, self.origins, ends or {})
        self.first_starved: str | None = None
        self.met_zero_weight = False
        self.graph = graph
        self._inventory = inventory
        self._held = held
        self._first = first = ends is None
        # Rescaling a result saves repeating the product, but rounds differently from
        # the finished model, and a very deep chaotic network amplifies that.
        self._may_round_differently = first and inventory.matrices <= 64
        self._compared: set[int] = set()  # Parameters that met a signal in no product.
        self._results = Results()
        self._noise: Tensor | None = None  # A zero layer's bias, after dropout.

    def intercept(
        self,
        operation: str,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        """Run a torch function; if it is a layer, run it at unit variance."""
        if operation in products.OPERATIONS:
            product = products.product_in(operation, func, args, kwargs, self.origins)
            if product:
                return self._run_layer(product)
            if self._first:  # No later pass notes its results.
                self.generators.update(self._results.makers_of_weights(operation, args))
        elif operation == "add":
            tables = self._inventory.addable
            if rows := products.added_rows(func, args, self.origins, tables):
                args = [self._run_layer(rows) if a is rows.weight else a for a in args]
        if func in _NEED_A_GRAPH and not self.graph:
            raise GraphNeeded
        if latest := self.endings.latest:
            self._rewrite(self.endings.before(operation, args))
        bare = self.met_zero_weight and operation in DROPOUT and _is_bare_bias(args[0])
        result = func(*args, **kwargs)
        if bare:
            self._noise = result
        operands = tensors_in([*args, *kwargs.values()])
        origins = list(filter(None, map(self.origins.of, operands)))
        if not (origins or latest):
            return result
        self.touched.update(memory(t) for t in operands if self.origins.of(t))
        if not tensors_in(result):
            return result
        if latest and any(t is latest.result for t in operands):
            self._rewrite(self.endings.after(operation, func, args, kwargs, result))
        if origins:
            self.origins.follow(operation, operands, result)
        if origins and not self.origins.of(tensors_in(result)[0]):
            if operation in GAINS or operation.endswith("norm"):
                gains = (
                    t for t in operands if (o := self.origins.of(t)) and o.parameters
                )
                self.met_zero_weight |= any(not gain.any() for gain in islice(gains, 1))
            for parameter in (p for origin in origins for p in origin.parameters):
                reason = _not_a_weight(parameter, operation)
                self.reasons.setdefault(id(parameter), reason)
                if operation not in CASTS:
                    self._compared.add(id(parameter))
        return result

    def owns(self, value: object) -> bool:
        """Say whether a value owes nothing to the batch."""
        return self.origins.of(value) is not None

    def _run_layer(self, product: Product) -> Tensor:
        self.endings.latest = None
        if bias := self.origins.of(product.bias):
            self.endings.biases.update(map(id, bias.parameters))
        if product.operation in products.LISTING:  # It may multiply several weights.
            known = filter(None, map(self.origins.of, tensors_in(product.args)))
            self.reasons.update({id(p): INDIRECT for o in known for p in o.parameters})
        if learned := self.origins.of(product.signal):
            self.reasons.update({id(p): INPUT for p in learned.parameters})
        parameters, handles, _ = product.origin
        if mapped(product.signal):
            self.reasons.update({id(parameter): MAPPED for parameter in parameters})
            return product.output(1)
        free = self._inventory.trainable(handles)
        if not free:
            self.met_zero_weight |= not (opaque(product.weight) or product.weight.any())
            self.reasons.update({id(parameter): FIXED for parameter in parameters})
            result = product.output(1)
            if not math.isfinite(variance(result)):
                raise _not_finite(self._inventory.name_of(parameters[0]), product)
            return result
        handle = free[0] if len(free) == 1 else max(free, key=Tensor.numel)
        handle = self._inventory.widened(handle)
        key = self._inventory.place_of(handle)
        if key in self._inventory.generators:
            self.reasons.update({id(parameter): GENERATES for parameter in parameters})
            return product.output(1)
        if (layer := self.layers.get(key)) is None:
            name = self._inventory.name_of(handle)
            layer = self.layers[key] = Layer(handle, name, held=key in self._held)
        if len(parameters) > 1 or parameters[0] is not handle:
            self.reasons.update({id(parameter): INDIRECT for parameter in parameters})
        earlier_calls = len(layer.uses)
        if key in self.endings.expected and not earlier_calls:
            result = product.output(1)  # Measured at its end, as the model computes it.
        else:
            result = self._calibrated(layer, product)
        if self._first:
            self._results.note(result, key, indexed=product.operation == "getitem")
        self.endings.begin(product, result, key, earlier_calls)
        return result

    def _calibrated(
        self, layer: Layer, product: Product, result: Tensor | None = None
    ) -> Tensor:
        """Settle a factor; ``result`` is the output at the present one, if known."""
        settled = self._settle_table(layer, product) or layer.held or bool(layer.uses)
        # A pass after the first expects unit variance, so it measures before it solves.
        if settled or not self._first:
            result = product.output(layer.factor) if result is None else result
            measured = variance(result)
            if settled and not (product.is_lookup or product.signal.any()):
                return result
            if settled or abs(measured - 1) <= tolerance(result.dtype):
                return self._record(layer, product, result, measured)
        share, rest, native = product.parts()
        factor = self._solve(layer, product, share, rest)
        if factor is None:
            return product.output(1)
        slack = tolerance(product.weight.dtype) / (2 if self._first else 1)
        if not (self._first or layer.aim):
            slack /= 10  # It measured wrong, which only rounding can excuse.
        if abs(factor * factor - 1) < slack:
            result = product.output(1)
            return self._record(layer, product, result, variance(result))
        layer.factor = factor
        if self._may_round_differently and native and factor < _LARGEST:
            result = _scaled(share, factor, rest)
        else:
            result = product.output(factor)
        return self._record(layer, product, result, 1.0)  # The next pass measures it.

    def _settle_table(self, layer: Layer, product: Product) -> bool:
        """Scale a table by all its rows, if its output is not to have unit variance."""
        inventory, table = self._inventory, id(layer.handle)
        searched = table in self._compared and not self.owns(product.signal)
        if searched and not any(layer.lookups) and product.picks_rows():
            inventory.codebooks.add(table)  # The comparison may have been a product.
        if layer.held or layer.aim == CODEBOOK:
            return False
        handle, factor = layer.handle, None
        opening = product.is_lookup and self._first and not layer.uses
        if table in inventory.codebooks:
            # Aiming at the rows that were picked would pick others, without end.
            if factor := factor_for(variance(handle), handle.dtype):
                layer.aim = CODEBOOK
        elif opening and (width := handle.shape[-1:].numel()) in inventory.tied_widths:
            # Right for a head on normalized input. The search has the last word.
            factor = factor_for(width * mean_square(handle), handle.dtype)
        layer.factor = factor or layer.factor
        return bool(factor)

    def _solve(
        self, layer: Layer, product: Product, share: Tensor, rest: Tensor | None
    ) -> float | None:
        """Return the factor for unit variance, or give the layer a reason for none."""
        factor = unit_factor(share, rest)
        if math.isnan(factor):
            raise _not_finite(layer.name, product)
        # Behind a zero, a layer sees only biases, and must not be fitted to them.
        cut_off = self.met_zero_weight or self.first_starved is not None
        if factor == math.inf and not product.weight.any():
            layer.reason, self.met_zero_weight = ZERO, True
        elif share.numel() == 1:
            layer.reason = "its output is a single number, which has no variance"
        elif factor == math.inf or (cut_off and self._carries_nothing(product)):
            self.first_starved = self.first_starved or layer.name
            layer.reason = STARVED
        elif factor == 0:
            layer.aim = CROWDED
            return unit_factor(share, None)
        else:
            return factor
        return None

    def _carries_nothing(self, product: Product) -> bool:
        return product.signal is self._noise or product.signal_is_constant()

    def _record(
        self, layer: Layer, product: Product, result: Tensor, measured: float
    ) -> Tensor:
        if not math.isfinite(measured):
            raise _not_finite(layer.name, product)
        layer.reason = layer.aim or AT_TARGET
        layer.uses.append(Use(measured, product.is_lookup, self.owns(product.signal)))
        return result

    def leave(self, name: str, module: nn.Module, output: object) -> Tensor | None:
        """Return a hand-written layer's output, calibrated."""
        ended = self.endings.leave(module, output)
        return unwatched(self._with_its_tail, ended) if ended else None

    def _rewrite(self, ended: Unfinished | None) -> None:
        """Calibrate a result in place, since the model may already hold it."""
        if ended and (result := self._with_its_tail(ended)) is not ended.result:
            ended.result.data.copy_(result)

    def _with_its_tail(self, ended: Unfinished) -> Tensor:
        layer, earlier = self.layers[ended.key], ended.earlier_calls
        del layer.uses[earlier:]
        current = earlier or (layer.factor == 1 and not self._first)
        if not earlier:
            layer.factor, layer.aim = 1.0, ""
        with ended.autocast():
            return self._calibrated(
                layer, ended.product, ended.result if current else None
            )


def _scaled(share: Tensor, factor: float, rest: Tensor | None) -> Tensor:
    if rest is not None and rest.dim() == 1:  # A larger one would impose its layout.
        return rest.add(share, alpha=factor)
    share.mul_(factor)
    return share if rest is None else share.add_(rest)


def _is_bare_bias(signal: Tensor) -> bool:
    return signal.dim() > 1 and not mapped(signal) and same_for_all_examples(signal)


def _not_a_weight(parameter: Tensor, operation: str) -> str:
    if parameter.is_complex():
        return "it is complex, and only real weights are calibrated"
    if operation.startswith(("lstm", "gru", "rnn_")):
        return "it is inside a fused recurrent layer, whose products cannot be measured"
    if operation.endswith("norm"):
        return "it belongs to a normalization layer"
    return f"it was not seen to be a layer's weight (it is used by {operation})"


def _not_finite(name: str, product: Product) -> NotFinite:
    suspects = {"input": product.signal, "weight": product.weight, "bias": product.bias}
    readable = ((k, t) for k, t in suspects.items() if t is not None and not opaque(t))
    culprits = ((k, t.dtype) for k, t in readable if not t.isfinite().all())
    part, dtype = next(culprits, None) or ("output", product.output(1).dtype)
    return NotFinite(
        f"cannot calibrate {name}: the layer's {part} is not finite in {dtype}"
    )
