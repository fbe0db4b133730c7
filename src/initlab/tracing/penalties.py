"""Keep weight decay, and other terms that read no data, out of the backward pass."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.autograd import grad

from initlab.guards import Parts, tensors_in
from initlab.tracing.interceptor import Interceptor
from initlab.tracing.provenance import Provenance
from initlab.tracing.sizes import norm

_SUMS = {"add", "radd", "sub", "rsub"}


class Penalties(Interceptor):
    """Detach each number that is made of weight matrices alone, as it joins a loss.

    Its gradient would reach every weight, and so hide those that the data do not.

    Attributes:
        found: The penalties, still with their graphs.
    """

    def __init__(self, parts: Parts, provenance: Provenance) -> None:
        super().__init__({})
        self.found: list[Tensor] = []
        self._parameters, self._provenance = parts.parameters, provenance
        self._own = provenance.own

    def intercept(
        self,
        operation: str,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        """Run one function of a loss that is computed outside the model."""
        args = self.cut_from(operation, func, args)
        result = func(*args, **kwargs)
        operands = tensors_in([*args, *kwargs.values()])
        _, signals = self._provenance.follow(operation, operands, result)
        if signals and id(result) in self._own:
            self._provenance.overwritten(result)
        return result

    def cut_from(
        self, operation: str, func: Callable[..., Any], args: Sequence[Any]
    ) -> Sequence[Any]:
        """Return a function's arguments, with a penalty detached if it joins a sum."""
        if operation not in _SUMS or len(args) != 2:
            return args
        left, right = args
        in_place = func.__name__ == f"{operation}_"
        # A running total may start as a plain zero.
        total = in_place and left.dim() == 0 and not left.requires_grad
        if self._is_penalty(right) and (total or self._may_be_loss(left)):
            return left, self._cut(right)
        if self._is_penalty(left) and self._may_be_loss(right) and not in_place:
            return self._cut(left), right
        return args

    def without(self, outputs: list[Tensor]) -> list[Tensor]:
        """Leave out the penalties that a model returns beside something else."""
        rest = [tensor for tensor in outputs if not self._is_penalty(tensor)]
        self.found += filter(self._is_penalty, outputs)
        return rest or outputs

    def non_finite_gradients(self, wanted: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the gradients by which a penalty would still ruin the first step."""
        if not self.found or not wanted:
            return {}
        sources = [*wanted.values()]
        pulls = grad(self.found, sources, retain_graph=True, allow_unused=True)
        named = zip(wanted, pulls, strict=True)
        return {n: g for n, g in named if g is not None and not math.isfinite(norm(g))}

    def _cut(self, penalty: Tensor) -> Tensor:
        self.found.append(penalty)
        return penalty.detach()

    def _is_penalty(self, value: Any) -> bool:
        if id(value) not in self._own or value.numel() != 1 or value.is_leaf:
            return False
        if isinstance(value._base, nn.Parameter):  # One entry is an ordinary weight.
            return False
        behind = (self._parameters[name] for name in self._own[id(value)][1])
        return any(weight.dim() > 1 and weight.numel() > 1 for weight in behind)

    def _may_be_loss(self, value: Any) -> bool:
        learned = isinstance(value, Tensor) and value.requires_grad
        return learned and value.dim() < 2 and id(value) not in self._own
