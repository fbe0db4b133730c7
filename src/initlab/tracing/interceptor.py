"""See every torch function that a model calls, and the modules that call them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as every_module
from torch.overrides import (
    TorchFunctionMode,
    handle_torch_function,
    has_torch_function,
    redispatch_function,
)

from initlab.guards import uncompiled
from initlab.tracing import spelled

_ALIASES = {"multiply": "mul", "divide": "div", "true_divide": "div", "subtract": "sub"}


class Interceptor(TorchFunctionMode):
    """Hand each torch function to ``intercept``, and each module's result to ``leave``.

    Module hooks alone would miss functional activations, raw matrix products and the
    projections inside attention.

    Args:
        modules: The modules to follow, by name.
    """

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._names = {id(module): name for name, module in modules.items()}
        self._spelling = spelled.Spelling()

    def intercept(
        self,
        operation: str,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        """Run one torch function, whose name without underscores is ``operation``."""
        raise NotImplementedError

    def owns(self, value: object) -> bool:
        """Say whether a value is one of the model's tensors, or made of them alone."""
        return False

    def attend(self, query: Tensor, key: Tensor) -> None:
        """Note that multi-head attention is about to run on these, with time first."""

    def enter(self, name: str) -> None:
        """Note that a module is about to run."""

    def leave(self, name: str, module: nn.Module, output: Any) -> Any:
        """See a module's output, and return a replacement or None."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Intercept whatever is computed inside this block."""
        with uncompiled(), ExitStack() as hooks:
            if self._names:  # Two hooks for all modules cost less than two on each.
                before = every_module.register_module_forward_pre_hook(self._before)
                hooks.enter_context(before)
                after = every_module.register_module_forward_hook(
                    self._after, always_call=True
                )
                hooks.enter_context(after)
            with self:
                yield

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        # An exported model calls overloads, such as linear.default.
        operation = getattr(func, "__name__", "").partition(".")[0].strip("_")
        operation = _ALIASES.get(operation, operation)
        if operation == "get":  # A property, such as .T
            operation = getattr(getattr(func, "__self__", None), "__name__", "")
        elif operation == "multi_head_attention_forward":
            self.attend(*args[:2])
            with self:  # Step inside, where the projections are.
                return redispatch_function(func, types, args, kwargs)
        elif func is unwatched:
            return args[0](*args[1:])
        kwargs = kwargs or {}
        if operation not in spelled.STEPS:
            return self.intercept(operation, func, args, kwargs)
        if whole := self._spelling.completed(operation, func, args, kwargs, self.owns):
            return self.intercept(*whole, {})
        result = self.intercept(operation, func, args, kwargs)
        self._spelling.note(operation, args, result)
        return result

    def _before(self, module: nn.Module, args: object) -> None:
        if (name := self._names.get(id(module))) is not None:
            self.enter(name)

    def _after(self, module: nn.Module, args: object, output: Any) -> Any:
        name = self._names.get(id(module))
        return None if name is None else self.leave(name, module, output)


def unwatched(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function from a module hook without its operations being intercepted."""
    if has_torch_function((None,)):  # True whenever a mode is on.
        return handle_torch_function(unwatched, (), function, *args)
    return function(*args)
