"""How much of a bounded function's output a small change of input would not move."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from initlab.tracing.candidates import GATED, candidates
from initlab.tracing.sizes import MASKED, real


def _near_one(y: Tensor) -> Tensor:
    return y.abs() > 0.99  # Here tanh has a fiftieth of its greatest slope.


_TANH = ["tanh", "softsign", "erf", "rnn_tanh", "rnn_tanh_cell"]
_SIGMOID = ["sigmoid", "hardsigmoid", "special_expit"]
# For each bounded function, which outputs lie where it is flat.
FLAT: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(_TANH, _near_one),
    **dict.fromkeys(_SIGMOID, lambda y: _near_one(2 * y - 1)),
    **dict.fromkeys(
        ["hardtanh", "relu6"], lambda y: (y != 0) & (y.abs() == y.abs().max())
    ),
}
BOUNDED = {*FLAT, "softmax", "scaled_dot_product_attention", *GATED}


def saturated_share(
    operation: str, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor
) -> float:
    """Return the flat share of one of ``BOUNDED``. What a mask shut does not count."""
    if operation == "scaled_dot_product_attention":
        named = dict(zip(["query", "key"], args, strict=False), **kwargs)
        return _attention_share(named["query"], named["key"], named.get("scale"))
    if operation in GATED:
        return max(share_of(_near_one(c)) for c in candidates(operation, args, result))
    signal, values = args[0] if args else kwargs["input"], real(result)
    if operation == "softmax":
        axis = args[1] if len(args) > 1 else kwargs.get("dim")
        return _one_hot_share(real(signal), values, -1 if axis is None else axis)
    flat = FLAT[operation](values)
    if (share := share_of(flat)) > 0.5 and signal.shape == flat.shape:
        return share_of(flat[real(signal) > MASKED])
    return share


def share_of(flat: Tensor) -> float:
    """Return the share of the entries that are true."""
    return flat.count_nonzero().item() / max(1, flat.numel())


def _one_hot_share(logits: Tensor, weights: Tensor, axis: int) -> float:
    decided = _near_one(weights.amax(axis))
    if not decided.any():
        return 0.0
    has_a_choice = (logits > MASKED).sum(axis) > 1
    return share_of(decided[has_a_choice])


def _attention_share(query: Tensor, key: Tensor, scale: float | None) -> float:
    """Recompute a corner of the weights that fused attention never shows."""
    heads = min(4, *(t.shape[-3] if t.dim() > 2 else 1 for t in (query, key)))
    corner = (slice(4),) * (query.dim() - 3) + (slice(heads), slice(32))
    query, key = (real(t)[corner[-t.dim() + 1 :]] for t in (query, key))
    logits = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    return _one_hot_share(logits, logits.softmax(-1), -1)
