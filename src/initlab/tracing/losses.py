"""Notice a loss that a model computes for itself."""

from torch import Tensor
from torch.nn import functional

from initlab.guards import tensors_in
from initlab.tracing.sizes import measurable

_FUNCTIONS = {
    *(name for name in dir(functional) if name.endswith("_loss")),
    *("cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits"),
    "kl_div",
}


class Losses:
    """Follows what enters and leaves torch's loss functions. Holding one keeps its id.

    Attributes:
        predictions: What those functions scored, by id.
        results: What they returned and whatever was made of that, by id.
    """

    def __init__(self) -> None:
        self.predictions: dict[int, Tensor] = {}
        self.results: dict[int, Tensor] = {}

    def follow(self, operation: str, signals: list[Tensor], result: object) -> None:
        """Note one call of any torch function."""
        if operation in _FUNCTIONS:
            scored = (t for t in signals if t.requires_grad and measurable(t))
            self.predictions |= {id(tensor): tensor for tensor in scored}
        elif not self.results or self.results.keys().isdisjoint(map(id, signals)):
            return
        self.results |= {id(tensor): tensor for tensor in tensors_in(result)}
