"""Turn a forward pass into a list of measured calls."""

import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from initlab.guards import Parts, base_of, tensors_in
from initlab.tracing import calls, dropout
from initlab.tracing.calls import Call
from initlab.tracing.examples import Examples
from initlab.tracing.interceptor import Interceptor, unwatched
from initlab.tracing.losses import Losses
from initlab.tracing.penalties import Penalties
from initlab.tracing.provenance import Provenance
from initlab.tracing.results import Results
from initlab.tracing.saturation import BOUNDED, saturated_share
from initlab.tracing.sizes import Size, measurable, typical_variation
from initlab.tracing.slopes import follow_slope, squashed_call
from initlab.tracing.spelled import SUMMED_PRODUCT, varying_axes

_RESULTS = (Tensor, tuple)
LARGE_DATA = 2.0  # Standardized data, and a table's rows, vary by less.


class Recorder(Interceptor):
    """Record each use of a weight, each activation and each module's output.

    A result is reduced to numbers at once, before an in-place operation can overwrite
    it.

    Args:
        parts: The model.
        zeros: The names of its parameters that are all zero.

    Attributes:
        calls: The calls in execution order. A backward pass adds their gradients.
        examples: Where the signals keep their examples.
        last_product: The result of the last call that used a weight matrix.
        losses: The losses that the model computed, and what they scored.
        penalties: The terms of the loss that read no data.
        sequences: The recurrent layers' inputs, whose gradients must be asked for.
        blockers: Each call that multiplied a varying signal by zero, with that zero.
        severed: The graph nodes whose results were detached.
        unmeasured: The modules in which a result could not be read.
        noisy: Whether any dropout or sampled noise was left out.
        shared: For each draw of noise that the examples shared, how many they were.
    """

    def __init__(self, parts: Parts, zeros: Collection[str]) -> None:
        super().__init__(parts.modules)
        self.calls: list[Call] = []
        self.examples = Examples(parts.modules.values())
        self.last_product: Tensor | None = None
        self.losses = Losses()
        self.sequences: list[Tensor] = []
        self.blockers: dict[Call, Tensor] = {}
        self.severed: list[object] = []
        self.unmeasured = {
            name
            for name, module in parts.modules.items()
            if isinstance(module, torch.jit.ScriptModule)
        }
        self.noisy = False
        self.shared: list[torch.Size] = []
        self._zeros = {id(parts.parameters[name]) for name in zeros}
        self._parameters = parts.parameters
        self._running = [""]
        self._last_entered = ""
        self._data_entered = False  # Whether a matrix has acted on the data yet.
        self._results = Results()
        self._untouched: weakref.ref[Tensor] | None = None  # The last call's result.
        self._provenance = Provenance(parts)
        self._own = self._provenance.own
        self.penalties = Penalties(parts, self._provenance)

    def watch_outputs(self, tensors: list[Tensor]) -> list[Call]:
        """Measure the model's outputs, apart from its calls, which ends the pass."""
        self.examples.settle(self.calls)
        outputs = [Call("", "output", self._size(t), t.shape) for t in tensors]
        for call, tensor in zip(outputs, tensors, strict=True):
            self._await_gradient(call, [tensor])
        return outputs

    def intercept(
        self,
        operation: str,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        """Run a torch function; record it if it uses a weight or is an activation."""
        self._untouched = None
        args = self.penalties.cut_from(operation, func, args)
        dropped = dropout.gradient_only(operation, func, args, kwargs, self._provenance)
        if dropped is not None:
            self.noisy = True
            return dropped
        if operation in dropout.FUSED and (
            quiet := dropout.turned_off(operation, args, kwargs)
        ):
            (args, kwargs), self.noisy = quiet, True
        if operation in calls.RECURRENT:
            args = (_with_own_gradient(args[0]), *args[1:])
            if _takes_time_first(args):
                self.examples.note_time_first(args[0])
        elif operation == "setitem":
            self._provenance.overwritten(args[0])
        elif self._provenance.noise and operation in calls.ARITHMETIC:
            for examples in self._example_counts():
                if self._provenance.share_noise(args, examples):
                    self.noisy = True
                    self.shared.append(examples)
        elif operation in ("detach", "data"):
            self.severed += [tensor.grad_fn for tensor in args[:1]]
        elif args and (operation in calls.CENTRING or operation in calls.MEANS):
            if before := self._results.call_behind(args[0], rearranged=True):
                before.centred |= operation in calls.CENTRING
                before.averaged |= operation in calls.MEANS
        elif operation == SUMMED_PRODUCT:
            self._forget(self._results.call_behind(args[-1]))
        result = func(*args, **kwargs)
        if not isinstance(result, _RESULTS) or isinstance(result, torch.Size):
            return result
        if operation in calls.REARRANGING and args:
            self._results.follow(args[0], result)
        operands = tensors_in([*args, *kwargs.values()])
        if operation in calls.CASTS:
            operands = operands[:1]
        weights, signals = self._provenance.follow(operation, operands, result)
        self.losses.follow(operation, signals, result)
        if signals and (weights or operation in calls.ACTIVATIONS):
            if isinstance(result, Tensor) and weights:
                result = self._as_signal(result, operands[0])
            try:
                if self._completes_a_layer(operation, weights, signals, result):
                    self._add_bias(self.calls[-1], weights, operands, result)
                    return result
                if weights:
                    self._look_for_a_bound(signals[0])
                if call := self._record(operation, args, result):
                    if operation in BOUNDED:
                        first = tensors_in(result)[0]
                        call.saturated = saturated_share(operation, args, kwargs, first)
                    if weights:
                        self._describe(call, weights, operands, signals, result)
            except RuntimeError:  # Values cannot be read under vmap, for example.
                self.unmeasured.add(self._running[-1])
        return result

    def owns(self, value: object) -> bool:
        """Say whether a value owes nothing to the batch."""
        return id(value) in self._own

    def attend(self, query: Tensor, key: Tensor) -> None:
        """Learn the layout of attention's inputs."""
        self.examples.note_time_first(query)
        self.examples.note_time_first(key)

    def enter(self, name: str) -> None:
        """Attribute the following calls to this module."""
        self._running.append(name)
        self._last_entered = name

    def leave(self, name: str, module: nn.Module, output: Any) -> None:
        """Record a module's output, unless a call inside it already stands for it."""
        try:
            if self._untouched is None or self._untouched() is not output:
                unwatched(self._record_output, name, type(module).__name__, output)
        except RuntimeError:
            self.unmeasured.add(name)
        self._running.pop()

    def _example_counts(self) -> Iterable[torch.Size]:
        # Before any layer has run, noise is the data, as it is for a generator.
        if self.last_product is None:
            return []
        return [self.examples.as_rows(self.last_product).shape[:1]]

    def _forget(self, call: Call | None) -> None:
        """Drop a call that has turned out to be a part of the next."""
        if call:
            self.calls.remove(call)
            self.blockers.pop(call, None)
            call.node = None

    def _as_signal(self, result: Tensor, first_operand: Tensor) -> Tensor:
        if result is not first_operand and result._base is not None:
            # A view loses its gradient hook if it is later changed in place.
            return result.clone()
        if id(result) in self._own:
            self._provenance.overwritten(result)
        return result

    def _look_for_a_bound(self, signal: Tensor) -> None:
        """Record the function that made a layer's input, if it may be saturated."""
        before = squashed_call(self.calls, signal)
        function = before and self._results.call_behind(signal)
        if before and function is not before:
            if function is None:
                function = self._add("a bounded function", [signal])
                function.module = before.module
            follow_slope(before, function, signal)

    def _record(self, operation: str, args: Sequence[Any], result: Any) -> Call | None:
        results = [t for t in tensors_in(result) if measurable(t)]
        if not results or id(results[0]) in self._own:
            return None
        call = self._add(operation, results)
        if operation in calls.RECURRENT and args[0].dim() == 3:
            time_axis = 0 if _takes_time_first(args) else 1
            call.sequence = args[0].detach().movedim(time_axis, 0)
            args[0].register_hook(partial(call.receive_steps, time_axis))
            self.sequences.append(args[0])
        return call

    def _describe(
        self,
        call: Call,
        weights: tuple[str, ...],
        operands: list[Tensor],
        signals: list[Tensor],
        result: Any,
    ) -> None:
        """Add to a call what is known of its weights, and of what they acted on."""
        call.weights = weights
        # addmm takes its bias first, so the signal is the first with two axes.
        signal = signals[0]
        if len(signals) > 1:
            signal = next((t for t in signals if t.dim() > 1), signal)
        call.source = self._size(signal) if measurable(signal) else None
        used = [t for t in operands if id(t) in self._own and self._own[id(t)][1]]
        if not used:
            return
        weight = max(used, key=Tensor.dim)
        if weight is not used[0]:
            call.weights = tuple(dict.fromkeys(self._own[id(weight)][1] + weights))
        root = base_of(weight)
        call.direct = isinstance(root, nn.Parameter)
        leads = weight is operands[0]
        call.fan_in, call.unit_axis = calls.layout(
            call.operation, weight, signal, leads
        )
        if call.fan_in:
            if not call.direct and measurable(weight):
                call.look_at_computed_weight(weight)
            first = self.last_product is None
            self.examples.note_product(call, signal, tensors_in(result)[0], first)
        entering = None if self._data_entered else call.source
        if call.fan_in > 1 and entering and entering.rms:
            self._data_entered = True
            floor = 0 if self.last_product is None else LARGE_DATA
            if (whole := entering.variation or 0) > floor:
                call.typical = typical_variation(signal, call.unit_axis, whole)
        if call.fan_in and call.source is None:
            call.look_for_fixed_rows(signal)
        if call.fan_in:
            self.last_product = tensors_in(result)[0].detach()
            call.look_for_equal_units(self.last_product, call.unit_axis)
        # Not a function of a zero, such as its square, which may never move it.
        if id(root) in self._zeros and call.size.variation == 0:
            varied = call.source and call.source.variation
            if varied and not weight.count_nonzero():
                self.blockers[call] = weight

    def _completes_a_layer(
        self,
        operation: str,
        weights: tuple[str, ...],
        signals: list[Tensor],
        result: Any,
    ) -> bool:
        """Say whether a call adds a bias to the product that was just recorded."""
        if operation not in ("add", "radd") or len(weights) != 1 or not self.calls:
            return False
        call = self.calls[-1]
        maker = self._results.call_behind(signals[0], rearranged=True, overwritten=True)
        is_vector = self._parameters[weights[0]].dim() == 1
        same_layer = maker is call and call.module == self._running[-1]
        alike = signals[0].shape == result.shape
        return same_layer and is_vector and alike and call.fan_in > 1

    def _add_bias(
        self, call: Call, bias: tuple[str, ...], operands: list[Tensor], result: Tensor
    ) -> None:
        """Make ``x @ w + b`` one call, as it is in ``linear``."""
        call.weights += bias
        call.size, call.units = self.examples.size_of(result), None
        self._note_result(call, result)
        self.last_product = result.detach()
        # The product may have been rearranged, so the bias shows where its units lie.
        axes = varying_axes(next(filter(self.owns, operands)))
        call.look_for_equal_units(self.last_product, max(axes, default=call.unit_axis))

    def _add(self, operation: str, results: list[Tensor]) -> Call:
        first = results[0]
        call = Call(self._running[-1], operation, self._size(first), first.shape)
        self.calls.append(call)
        self._await_gradient(call, results)
        self._note_result(call, first)
        return call

    def _note_result(self, call: Call, result: Tensor) -> None:
        self._results.note(call, result)
        self._untouched = weakref.ref(result) if call.node else None

    def _await_gradient(self, call: Call, results: list[Tensor]) -> None:
        for tensor in results:
            # Never on a leaf: it would outlive the pass, and the hook with it.
            if (node := tensor.grad_fn) is not None:
                call.node = call.node or node
                node.register_prehook(partial(call.receive, tensor.output_nr))

    def _size(self, tensor: Tensor) -> Size:
        call = self._results.call_behind(tensor)
        return call.size if call else self.examples.size_of(tensor)

    def _record_output(self, name: str, kind: str, output: Any) -> None:
        results = [t for t in tensors_in(output) if id(t) not in self._own]
        call = (
            self._results.call_behind(results[0], rearranged=True) if results else None
        )
        if call and call.node is None:
            # A custom autograd function joins the graph only once it has returned.
            self._await_gradient(call, results[:1])
        childless = self._last_entered == name
        if call and (call.module == name or not childless):
            return
        if (
            self.calls
            and self.calls[-1].operation in calls.RECURRENT
            and childless
            and self.calls[-1].module == name
        ):
            return
        if results := [t for t in results if measurable(t)]:
            self._add(kind, results[:1])


class Replay(Recorder):
    """Alter a pass as a recorder did, given its ``shared``, and measure nothing."""

    def __init__(self, parts: Parts, shared: Iterable[torch.Size]) -> None:
        super().__init__(parts, ())
        self._counts = set(shared)

    def _example_counts(self) -> Iterable[torch.Size]:
        return self._counts

    def leave(self, name: str, module: nn.Module, output: Any) -> None:
        """Ignore a module's output."""

    def _record(self, operation: str, args: Sequence[Any], result: Any) -> None:
        return None


def _takes_time_first(recurrent_args: Sequence[Any]) -> bool:
    return not recurrent_args[-1]  # The last argument is batch_first.


def _with_own_gradient(tensor: Tensor) -> Tensor:
    """Return a stand-in whose gradient comes from its one use alone."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return tensor.clone()
    return tensor.detach().requires_grad_()
