import random
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from initlab.guards import (
    check_batch,
    map_tensors,
    parts_of,
    tensors_in,
)
from initlab.snapshots import Snapshot, memory, preserved

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    note: str = "text"


class Restless(nn.Module):
    """Changes every kind of state that a forward pass can reach."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4, max_norm=0.1)
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("wide", torch.ones(1).expand(3))
        self.register_buffer("graph", torch.eye(3).to_sparse())
        self.plain = torch.zeros(2)
        self.history = []
        self.generator = torch.Generator()

    def forward(self, tokens):
        self.count = self.count + 1
        self.plain += 1
        self.history.append(random.random() + np.random.rand() + torch.rand(()))
        self.cache = torch.rand(2, generator=self.generator)
        self.norm.bias.data = torch.ones(4)
        return self.norm(self.table(tokens))


def draws(model):
    own = torch.rand((), generator=model.generator)
    return random.random(), np.random.rand(), torch.rand(()), own


def test_preserved_undoes_a_pass_that_ends_in_an_error():
    model = Restless()
    before = {name: t.clone() for name, t in model.state_dict().items()}
    address = model.norm.bias.data_ptr()
    with preserved(parts_of(model)):
        expected = draws(model)
    with pytest.raises(KeyError), preserved(parts_of(model)):
        model(torch.arange(5)).sum().backward()
        model.eval().requires_grad_(False)
        model.register_forward_hook(lambda *_: 1 / 0)
        raise KeyError
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor.to_dense(), before[name].to_dense()), name
    assert model.norm.bias.data_ptr() == address
    assert model.history == [] and not model.plain.any()
    assert not hasattr(model, "cache")
    assert all(module.training for module in model.modules())
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert draws(model) == expected
    model(torch.arange(5))  # The hook would raise.


def test_restore_keeps_the_named_tensors():
    layer = nn.Linear(2, 2)
    bias = layer.bias.clone()
    snapshot = Snapshot(parts_of(layer))
    nn.init.ones_(layer.weight), nn.init.ones_(layer.bias)
    snapshot.restore(keep={memory(layer.weight)})
    assert (layer.weight == 1).all() and torch.equal(layer.bias, bias)


def test_a_graph_built_before_the_snapshot_still_runs_backward():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    value = model(torch.ones(2)).sum()
    Snapshot(parts_of(model)).restore()
    value.backward()
    assert model[0].weight.grad is not None


@pytest.mark.parametrize(
    ("model", "error", "words"),
    [
        (nn.LazyLinear(3), ValueError, "weight is lazy"),
        (nn.Linear(2, 2, device="meta"), ValueError, "weight is on the meta"),
        (torch.relu, TypeError, "must be a torch.nn.Module"),
    ],
)
def test_a_model_without_values_is_refused(model, error, words):
    with pytest.raises(error, match=words):
        parts_of(model)


def test_an_empty_batch_is_refused_but_an_empty_cache_is_not():
    with pytest.raises(ValueError, match=r"empty.*\(0, 3\)"):
        check_batch((), {"batch": Batch(torch.ones(0, 3))})
    check_batch((torch.ones(2, 3),), {"cache": torch.ones(2, 0)})


def test_map_tensors_keeps_structure_and_identity():
    x = torch.zeros(2)
    value = {"pair": Pair(x, 3), "rest": [Batch(x), None]}
    mapped = map_tensors(lambda tensor: tensor + 1, value)
    assert mapped["pair"].left is mapped["rest"][0].x
    assert mapped["pair"].right == 3 and mapped["rest"][0].note == "text"
    assert [t.sum() for t in tensors_in(mapped)] == [2, 2]
    assert [t.sum() for t in tensors_in(value)] == [0, 0]
