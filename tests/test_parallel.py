"""Wrappers for several processes, on a process group that opens no connection."""

import copy

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

from initlab import calibrate_, diagnose
from initlab.models import mlp


@pytest.fixture
def mesh():
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield init_device_mesh("cpu", (2,))
    distributed.destroy_process_group()


def sharded(model, mesh):
    return fully_shard(model, mesh=mesh)


def gathered(model, mesh):
    """Its parameters are plain ones until the next backward pass."""
    sharded(model, mesh).unshard()
    return model


def split(model, mesh):
    return parallelize_module(model, mesh, {"2": ColwiseParallel()})


def replicated(model, mesh):
    return nn.parallel.DistributedDataParallel(model, init_sync=False)


@pytest.mark.parametrize("tool", [diagnose, calibrate_])
@pytest.mark.parametrize(
    ("wrap", "words"),
    [
        (sharded, "the model is sharded"),
        (gathered, "the model is sharded"),
        (split, "2.weight is sharded"),
        (replicated, "replicated in 2 processes"),
    ],
)
def test_a_distributed_model_is_refused_before_it_runs(x, mesh, tool, wrap, words):
    model = wrap(mlp([64, 8, 4]), mesh)
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(ValueError, match=words):
        tool(model, x)


def on_two_devices(model):
    """Without a GPU, torch's own forward runs on stand-ins for the transfers."""
    wrapped = nn.DataParallel(model, [0, 0])
    if not torch.cuda.is_available():
        wrapped.device_ids, wrapped.src_device_obj = [0, 0], torch.device("cpu")
        wrapped.scatter = lambda args, kwargs, devices: ([args], [kwargs])
        wrapped.replicate = lambda *_: pytest.fail("the model was replicated")
    return wrapped


def test_data_parallel_is_measured_like_the_model_inside(x):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, x = mlp([64] * 15).to(device), x.to(device)
    wrapped = on_two_devices(copy.deepcopy(model))
    (ours,), (theirs,) = diagnose(wrapped, x).findings, diagnose(model, x).findings
    assert (ours.kind, ours.measured) == ("vanishing", pytest.approx(theirs.measured))
    assert len(calibrate_(wrapped, x).changed) == 14
    assert wrapped.device_ids == [0, 0]
    assert wrapped.module(x).var().item() == pytest.approx(1, abs=2e-3)
