"""How much of a bounded function's output a small change of input would not move."""

from collections.abc import Callable, Sequence

from torch import Tensor

from initlab.tracing.sizes import MASKED, real


def _near_one(y: Tensor) -> Tensor:
    return y.abs() > 0.99  # Here tanh has a fiftieth of its greatest slope.


# For each bounded function, which outputs lie where it is flat.
FLAT: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(["tanh", "softsign", "erf", "gru", "rnn_tanh"], _near_one),
    **dict.fromkeys(["sigmoid", "hardsigmoid"], lambda y: _near_one(2 * y - 1)),
    **dict.fromkeys(
        ["hardtanh", "relu6"], lambda y: (y != 0) & (y.abs() == y.abs().max())
    ),
}
BOUNDED = {*FLAT, "softmax", "scaled_dot_product_attention", "lstm"}


def saturated_share(
    operation: str, operands: Sequence[Tensor], result: Tensor, scale: float | None
) -> float:
    """Return the flat share of one of ``BOUNDED``. What a mask shut does not count."""
    signal, values = real(operands[0]), real(result)
    if operation == "scaled_dot_product_attention":
        return _one_hot_share(_attention_sample(signal, real(operands[1]), scale))
    if operation == "lstm":
        return _gate_share(signal, operands)
    if operation == "softmax":
        share = _one_hot_share(values)
        if share > 0.1:  # A mask that leaves one choice gives a weight of one too.
            share *= _choices(signal, values) > 1
        return share
    flat = FLAT[operation](values)
    count = flat.count_nonzero().item()
    if 2 * count < flat.numel() or signal.shape != flat.shape:
        return count / flat.numel()
    unmasked = flat[~(signal <= MASKED)]
    return unmasked.count_nonzero().item() / max(1, len(unmasked))


def _one_hot_share(weights: Tensor) -> float:
    # Each distribution sums to one, along whichever axis it lies.
    distributions = weights.sum().item()
    if not 0 < distributions < 0.99 * weights.numel():
        return 0.0
    return _near_one(weights).count_nonzero().item() / distributions


def _choices(logits: Tensor, weights: Tensor) -> int:
    """Count the unmasked entries of a typical distribution."""
    return round((logits > MASKED).count_nonzero().item() / weights.sum().item())


def _attention_sample(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    """Recompute a corner of the weights that fused attention never shows."""
    heads = min(t.shape[-3] if t.dim() > 2 else 1 for t in (query, key))
    corner = (slice(0, 4),) * (query.dim() - 3) + (
        slice(0, min(4, heads)),
        slice(0, 32),
    )
    query, key = (t[corner[-t.dim() + 1 :]] for t in (query, key))
    return (query @ key.mT * (scale or query.shape[-1] ** -0.5)).softmax(-1)


def _gate_share(inputs: Tensor, operands: Sequence[Tensor]) -> float:
    """Recompute what some inputs do to the gates that a fused LSTM never shows."""
    weight = real(next(t for t in operands[1:] if t.dim() == 2))
    gates = (inputs.flatten(0, -2)[:64] @ weight.T).sigmoid()
    return FLAT["sigmoid"](gates).count_nonzero().item() / gates.numel()
