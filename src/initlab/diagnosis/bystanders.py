"""Keep the buffers of modules that run but are no part of the model, as a critic is."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from initlab.guards import Parts, uncompiled, wrapped
from initlab.snapshots import rewritten
from initlab.tracing import measurable


@contextmanager
def bystanders_kept(parts: Parts) -> Iterator[None]:
    """Undo what each call of such a module does to its buffers, as the call ends.

    A later moment would not do: the caller may lend it other tensors for that call.
    """
    own = {*map(id, parts.modules.values())}
    running: dict[int, list[tuple[str, Tensor, Tensor]]] = {}

    def before(module: nn.Module, args: object) -> None:
        if id(module) not in own:
            # The parts of a scripted module run no hooks of their own.
            scripted = isinstance(module, torch.jit.ScriptModule)
            named = module.named_buffers(recurse=scripted)
            kept = [(n, b, b.detach().clone()) for n, b in named if _is_plain(b)]
            running[id(module)] = kept

    def after(module: nn.Module, args: object, output: object) -> None:
        for name, buffer, values in running.pop(id(module), ()):
            rewritten(buffer.data, values)
            now = getattr(module, name, None)
            # It may have been replaced by a new value, or else moved or cast for good.
            if now is not None and now is not buffer and now.type() == buffer.type():
                setattr(module, name, buffer)

    with (
        uncompiled(),
        every_module.register_module_forward_pre_hook(before),
        every_module.register_module_forward_hook(after, always_call=True),
    ):
        yield


def _is_plain(buffer: Tensor) -> bool:
    if nn.parameter.is_lazy(buffer) or wrapped(buffer):
        return False
    return measurable(buffer) or buffer.dtype == torch.int64  # A count of batches.
