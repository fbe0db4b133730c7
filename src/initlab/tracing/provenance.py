"""Tell weights from signals, and both from noise, by what each tensor was made of."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn

from initlab.guards import Parts, tensors_in
from initlab.tracing.calls import ENTRYWISE

_GAUSSIAN = {"randn", "randn_like", "normal"}
_COINS = {"rand", "rand_like", "uniform", "bernoulli"}
# These make a tensor from nothing, or from another's shape alone.
_FACTORIES = {
    *("randn", "rand", "ones", "eye", "full", "empty", "arange", "linspace"),
    *("randn_like", "rand_like", "ones_like", "empty_like", "new_ones", "new_empty"),
    *("zeros", "zeros_like", "new_zeros", "full_like"),
}


class Provenance:
    """Follows the tensors that owe nothing to the batch. Holding one keeps its id.

    Attributes:
        own: The model's tensors and those made from them, such as a transposed,
            masked or sampled weight, by id. Each has the parameters behind it.
        noise: Gaussian draws that the model made, and their multiples, by id.
    """

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self.own: dict[int, tuple[Tensor, tuple[str, ...]]] = {
            **{id(buffer): (buffer, ()) for buffer in parts.buffers.values()},
            **{id(p): (p, (name,)) for name, p in parts.parameters.items()},
        }
        self.noise: dict[int, Tensor] = {}
        self._made: dict[int, Tensor] = {}  # From factories alone; includes the noise.
        self._tossed: set[int] = set()  # Those of them that come from a uniform draw.

    def follow(
        self, operation: str, operands: list[Tensor], result: object
    ) -> tuple[tuple[str, ...], list[Tensor]]:
        """Note a result; return the parameters and the signals that went into it."""
        own, signals = self.own, []
        weights: tuple[str, ...] = ()
        fresh = operation in _FACTORIES
        if operation == "normal":  # It overwrites a tensor, or draws around one.
            fresh = all(t is result or self._is_constant(t) for t in operands)
            fresh = fresh and id(result) not in own
        if fresh:
            operands = []
        for tensor in operands:
            if id(tensor) in own:
                weights += own[id(tensor)][1]
            else:
                signals.append(tensor)
        weights = tuple(dict.fromkeys(weights))
        if (operands and not signals) or (
            weights and operation in ENTRYWISE and self._alters_weight(operands)
        ):
            for tensor in tensors_in(result):
                own.setdefault(id(tensor), (tensor, weights))
            return weights, []
        if isinstance(result, Tensor) and (fresh or (self._made and operands)):
            self._note_if_made(operation, operands, result)
        return weights, signals

    def overwritten(self, tensor: Tensor) -> None:
        """Forget a tensor into which data may have been written."""
        if not isinstance(tensor, nn.Parameter):
            self.own.pop(id(tensor), None)
            self._unmake(tensor)

    def share_noise(self, args: Sequence[object], examples: torch.Size) -> bool:
        """Give every example the same noise, if it is about to join something learned.

        It would pass for variation across examples. Return whether there was any.
        A draw whose first length is not ``examples`` is left alone: it may count
        samples there, which would then look like examples that do not differ.
        """
        operands = tensors_in(args)
        drawn = [t for t in operands if id(t) in self.noise and t.dim() > 1]
        drawn = [noise for noise in drawn if noise.shape[:1] == examples]
        learned = any(t.requires_grad for t in operands if id(t) not in self.noise)
        if not (drawn and learned) or self._alters_weight(operands):
            return False
        for noise in drawn:
            with suppress(RuntimeError):  # It may be expanded, or inside vmap.
                noise.data[1:] = noise.data[:1]
        return True

    def dropout_mask(self, factors: Sequence[Any]) -> Tensor | None:
        """Find a factor that zeroes random parts of the other, a learned signal."""
        if not self._tossed or len(factors) != 2:
            return None
        mask, signal = factors if id(factors[0]) in self._tossed else factors[::-1]
        learned = isinstance(signal, Tensor) and signal.requires_grad
        if id(mask) not in self._tossed or not learned or id(signal) in self.own:
            return None
        with suppress(RuntimeError):  # Inside vmap.
            fits = torch.broadcast_shapes(mask.shape, signal.shape) == signal.shape
            if fits and torch.is_grad_enabled() and mask.min() == 0 < mask.max():
                return cast(Tensor, mask)
        return None

    def _note_if_made(
        self, operation: str, operands: list[Tensor], result: Tensor
    ) -> None:
        if not all(id(t) in self._made or _is_uniform(t) for t in operands):
            self._unmake(result)  # The operation may have been in place.
            return
        self._made[id(result)] = result
        if operation in _COINS or any(id(t) in self._tossed for t in operands):
            self._tossed.add(id(result))
        noisy = operation in _GAUSSIAN or any(id(t) in self.noise for t in operands)
        if noisy and result.is_floating_point():
            self.noise[id(result)] = result

    def _unmake(self, tensor: Tensor) -> None:
        for key in (id(tensor), id(tensor._base)):
            self._made.pop(key, None)
            self.noise.pop(key, None)
            self._tossed.discard(key)

    def _alters_weight(self, operands: list[Tensor]) -> bool:
        """Say whether these are a weight, and constants no larger than it."""
        if not all(map(self._is_constant, operands)):
            return False
        names = [n for t in operands if id(t) in self.own for n in self.own[id(t)][1]]
        entries = max((self._parts.parameters[n].numel() for n in names), default=0)
        return all(tensor.numel() <= entries for tensor in operands)

    def _is_constant(self, tensor: Tensor) -> bool:
        if id(tensor) in self.own or id(tensor) in self._made:
            return True
        plain = not tensor.requires_grad
        return plain and (_is_uniform(tensor) or id(tensor) in self._attributes)

    @cached_property
    def _attributes(self) -> dict[int, Tensor]:
        """The tensors that modules hold without having registered them."""
        values = (v for m in self._parts.modules.values() for v in vars(m).values())
        return {id(value): value for value in values if isinstance(value, Tensor)}


def _is_uniform(tensor: Tensor) -> bool:
    """Say whether a tensor is one plain number, perhaps expanded."""
    dense = tensor.layout == torch.strided and not tensor.is_nested
    return not tensor.requires_grad and dense and not any(tensor.stride())
