"""Models that are spread over several devices or processes."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from initlab.guards import Parts


@contextmanager
def in_one_piece(parts: Parts) -> Iterator[None]:
    """Keep ``DataParallel`` to its first device; refuse a model that is distributed."""
    _refuse_shards(parts)
    with ExitStack() as undo:
        for module in parts.modules.values():
            if isinstance(module, nn.DataParallel):
                # Its replicas would run in other threads, where nothing watches them.
                undo.callback(setattr, module, "device_ids", module.device_ids)
                module.device_ids = module.device_ids[:1]
            elif isinstance(module, nn.parallel.DistributedDataParallel):
                _refuse_replicas(module)
        yield


def _refuse_shards(parts: Parts) -> None:
    # These packages are slow to import, and one that is not loaded is not in use.
    fsdp = sys.modules.get("torch.distributed.fsdp")
    tensor = sys.modules.get("torch.distributed.tensor")
    kinds = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    kinds += (tensor.DTensor,) if tensor else ()
    named = [*parts.modules.items(), *parts.parameters.items()] if kinds else []
    for name, part in named:
        if isinstance(part, kinds):
            raise ValueError(
                f"{name or 'the model'} is sharded, so its weights cannot be measured "
                "or restored: pass the model before sharding it"
            )


def _refuse_replicas(module: nn.parallel.DistributedDataParallel) -> None:
    if (processes := module.process_group.size()) > 1:
        raise ValueError(
            f"the model is replicated in {processes} processes, which would fall out "
            "of step: pass it before wrapping it in DistributedDataParallel"
        )
