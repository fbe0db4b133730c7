"""Recompute the tanh that a fused LSTM or GRU writes to its state and never shows."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from initlab.guards import map_tensors, tensors_in
from initlab.tracing.sizes import real

GATED = {"lstm", "gru", "lstm_cell", "gru_cell"}
STEPS, EXAMPLES = 32, 8  # The corner of the batch that is recomputed.


def candidates(operation: str, args: Sequence[Any], result: Tensor) -> Iterator[Tensor]:
    """Yield some candidate values of each layer, in its forward direction."""
    if operation.endswith("cell"):
        inputs, state, *weights = map_tensors(real, args)
        yield _candidate(operation, inputs, tensors_in(state)[0], *weights)
        return
    packed = args[0].dim() == 2  # Then the batch sizes come second.
    state, weights, biased, layers, _, _, both_ways = args[1 + packed : 8 + packed]
    inputs, outputs = (_plain(_corner(t.detach(), args)) for t in (args[0], result))
    states = (_plain(t)[:, :EXAMPLES].chunk(layers) for t in tensors_in(state))
    count = len(weights) // layers
    for layer, state in enumerate(zip(*states, strict=True)):
        own = [_plain(w) for w in weights[layer * count : (layer + 1) * count]]
        hidden = outputs
        if layer + 1 < layers:
            start = state if operation == "lstm" else state[0]
            one_layer = own, biased, 1, 0.0, False, both_ways, False
            hidden = getattr(torch, operation)(inputs, start, *one_layer)[0]
        first = state[0][:1]
        before = torch.cat([first, hidden[:-1, :, : first.shape[-1]]])
        yield _candidate(operation, inputs, before, *own[: 4 if biased else 2])
        inputs = hidden


def _plain(tensor: Tensor) -> Tensor:
    return real(tensor).cpu()  # cuDNN would warn of one layer's weights taken alone.


def _corner(sequences: Tensor, args: Sequence[Any]) -> Tensor:
    """Return the first steps of the first examples, with time first and no padding."""
    if sequences.dim() == 2:
        sequences, lengths = pad_packed_sequence(PackedSequence(sequences, args[1]))
        sequences = sequences[: lengths[:EXAMPLES].min()]
    elif args[-1]:  # batch_first
        sequences = sequences.transpose(0, 1)
    return sequences[:STEPS, :EXAMPLES]


def _candidate(
    operation: str,
    inputs: Tensor,
    hidden: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
) -> Tensor:
    new, old = linear(inputs, weight_ih, bias_ih), linear(hidden, weight_hh, bias_hh)
    if operation.startswith("lstm"):
        return (new + old).chunk(4, -1)[2].tanh()
    (new_reset, _, new), (old_reset, _, old) = new.chunk(3, -1), old.chunk(3, -1)
    return (new + (new_reset + old_reset).sigmoid() * old).tanh()
