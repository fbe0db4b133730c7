"""Find where a hand-written layer ends, since it is that result which is calibrated.

It ends at its bias, or where the module that owns its weight returns it. A later
factor is someone else's, as a temperature or a soft cap is, unless it is the root of
1 / fan_in or 2 / fan_in and an activation follows.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from initlab.calibration.inventory import Inventory
from initlab.calibration.origins import Origins
from initlab.calibration.products import Product
from initlab.calibration.tails import step_in
from initlab.tracing.calls import ACTIVATIONS, CASTS
from initlab.tracing.candidates import GATED

_ENTRYWISE = ACTIVATIONS - GATED - {"softmax", "scaled_dot_product_attention"}


@dataclass(slots=True)
class Unfinished:
    """A product that is being followed through its tail.

    Attributes:
        product: The product, with the tail so far.
        result: What the model now holds.
        key: The place of its handle.
        earlier_calls: How many calls of that handle were measured before it.
        precision: The type in which autocast computed it, if it did.
        length: How many gains and offsets it had when it last ended.
    """

    product: Product
    result: Tensor
    key: Hashable
    earlier_calls: int
    precision: torch.dtype | None
    length: int = 0

    def autocast(self) -> torch.autocast:
        """Return the setting that the product had, which the model may have left."""
        device = self.product.weight.device.type
        return torch.autocast(device, self.precision, self.precision is not None)


class Endings:
    """Follows the latest product. A method returns it if the layer has just ended.

    Args:
        inventory: The model's tensors.
        origins: Those that this pass has made of them.
        expected: The last pass's ``lengths``. A layer ends no sooner in this one.

    Attributes:
        latest: The product that is being followed.
        lengths: For each handle, the gains and offsets that its first call had.
        biases: The ids of the parameters that are the layers' biases.
    """

    def __init__(
        self, inventory: Inventory, origins: Origins, expected: dict[Hashable, int]
    ) -> None:
        self.latest: Unfinished | None = None
        self.lengths: dict[Hashable, int] = {}
        self.biases: set[int] = set()
        self.expected = expected
        self._inventory, self._origins = inventory, origins

    def begin(
        self, product: Product, result: Tensor, key: Hashable, earlier_calls: int
    ) -> None:
        """Follow a new product."""
        if self._inventory.hand_written:
            device = product.weight.device.type
            cast = torch.is_autocast_enabled(device)
            precision = torch.get_autocast_dtype(device) if cast else None
            self.latest = Unfinished(product, result, key, earlier_calls, precision)

    def before(self, operation: str, args: Sequence[Any]) -> Unfinished | None:
        """See a function that is about to run."""
        latest = self.latest
        if latest and operation in _ENTRYWISE and args and args[0] is latest.result:
            scaled = self._is_raw(latest.product) and _offsets_fan_in(latest.product)
            return self._ended(latest) if scaled else None
        return None

    def after(
        self,
        operation: str,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        result: Any,
    ) -> Unfinished | None:
        """See a function that has made tensors from the latest result."""
        latest, self.latest = self.latest, None
        if latest is None:
            return None
        only_looked = operation in CASTS and args[0] is not latest.result
        if only_looked or getattr(result, "dtype", None) == torch.bool:
            self.latest = latest
            return None
        product = latest.product
        step = step_in(
            operation, func, args, kwargs, latest.result, result, self._origins
        )
        # An offset that is made of the weight, as a distance has, would change with it.
        origins = filter(None, map(self._origins.of, args))
        behind = {
            id(parameter) for origin in origins for parameter in origin.parameters
        }
        if step is None or behind & {*map(id, product.origin.parameters)}:
            return None
        latest.product = replace(product, tail=(*product.tail, step))
        latest.result, self.latest = result, latest
        if step.kind != "bias" or product.bias is not None or latest.length:
            return None
        self.biases |= behind
        return self._ended(latest) if self._is_raw(latest.product) else None

    def leave(self, module: nn.Module, output: object) -> Unfinished | None:
        """See a module's output."""
        latest, self.latest = self.latest, None
        if latest is None or latest.result is not output:
            return None
        own = {id(parameter) for parameter in module.parameters(recurse=False)}
        foreign = own.isdisjoint(map(id, latest.product.origin.parameters))
        return None if foreign else self._ended(latest)

    def _is_raw(self, product: Product) -> bool:
        if not product.tail or product.is_lookup:
            return False
        return self._inventory.stock.isdisjoint(map(id, product.origin.parameters))

    def _ended(self, latest: Unfinished) -> Unfinished | None:
        length = sum(step.kind not in ("view", "cast") for step in latest.product.tail)
        if length == latest.length:
            return None
        latest.length = length
        if latest.earlier_calls:
            return latest
        self.lengths[latest.key] = length
        return latest if length >= self.expected.get(latest.key, 0) else None


def _offsets_fan_in(product: Product) -> bool:
    gain = math.prod(step.gain for step in product.tail)
    fan_in, _ = product.layout
    variance = gain * gain * fan_in
    return any(math.isclose(variance, usual, rel_tol=1e-3) for usual in (1, 2))
