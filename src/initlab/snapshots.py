"""Undo whatever running a model changes: in the model, the batch and the generators."""

import operator
import random
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from initlab.guards import SCALARS, Parts, map_tensors, opaque, tensors_in, wrapped

_CONTAINERS = (dict, list, set, deque)


def memory(tensor: Tensor) -> int:
    """Identify the storage that a tensor shares with its views and its ties."""
    dense = tensor.layout == torch.strided and not opaque(tensor)
    return tensor.untyped_storage().data_ptr() if dense else id(tensor)


class _Contents:
    """The containers, tensors and generators that can be reached from some values.

    Args:
        values: Where to start.
        records: The kinds of object whose attributes are followed too.
        skip: Tensors to leave out.
    """

    def __init__(
        self, values: Iterable[Any], records: type, skip: Iterable[Tensor] = ()
    ) -> None:
        self._tensors: list[tuple[Tensor, Tensor, Tensor, Tensor | None, bool]] = []
        self._in_graphs: list[tuple[Tensor, object, Tensor]] = []
        self._empty: list[Any] = []
        self._filled: list[tuple[Any, list[Any]]] = []
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        seen = set(map(id, skip))
        pending = list(values)
        for value in pending:
            if type(value) in SCALARS:
                continue
            # Most values are a module's unused dicts of hooks.
            if (container := isinstance(value, _CONTAINERS)) and not value:
                self._empty.append(value)
            elif id(value) not in seen:
                seen.add(id(value))
                if container:
                    members = _members(value)
                    self._filled.append((value, members))
                    pending += value.values() if isinstance(value, dict) else members
                elif not isinstance(value, nn.Module):
                    pending += self._note(value, records)

    def _note(self, value: Any, records: type) -> Iterable[Any]:
        if isinstance(value, Tensor):
            if _is_a_result(value):
                self._in_graphs.append((value, value.grad_fn, value.clone()))
            elif value.is_leaf and not opaque(value):
                data, flag = value.data, value.requires_grad
                self._tensors.append((value, data, data.clone(), value.grad, flag))
        elif isinstance(value, tuple):
            return value
        elif isinstance(value, torch.Generator):
            self._generators.append((value, value.get_state()))
        elif isinstance(value, records) and not isinstance(value, ModuleType):
            return [getattr(value, "__dict__", None)]
        return ()

    def hide_gradients(self) -> None:
        """Until the next restore, keep ``.grad`` from a model that calls backward."""
        for tensor, _, _, grad, _ in self._tensors:
            if grad is not None:
                tensor.grad = None

    def restore(self, keep: Collection[int] = ()) -> None:
        """Put everything back, except the values whose ``memory`` is in ``keep``."""
        for container in filter(None, self._empty):
            container.clear()
        for container, members in self._filled:
            now = _members(container)
            # Only if it has changed, because some kinds refuse to be written to.
            if len(now) != len(members) or not all(map(operator.is_, now, members)):
                _refill(container, members)
        for tensor, data, values, grad, requires_grad in self._tensors:
            if not keep or memory(data) not in keep:
                # Through .data, so that a graph built earlier can still run backward.
                tensor.data = rewritten(data, values)
            if tensor.requires_grad != requires_grad and _cut_loose(tensor):
                tensor.requires_grad = requires_grad
            if tensor.is_leaf and tensor.grad is not grad:
                tensor.grad = grad
        for tensor, node, twin in self._in_graphs:
            if tensor.grad_fn is not node and _cut_loose(tensor):
                with torch.enable_grad():
                    tensor.copy_(twin)  # Which leads to the graph that it had.
            else:
                rewritten(tensor.data, twin.data)
        for generator, state in self._generators:
            generator.set_state(state)


class Snapshot(_Contents):
    """A model's state and the random generators' at one moment.

    It covers every module's attributes, which include its mode and its hooks, the
    containers among them, and each tensor's values, ``.grad`` and ``requires_grad``.
    It holds one copy of the model's tensors. The generators are those of every device
    that holds a part of the model or of the batch.
    """

    def __init__(self, parts: Parts, batch: Any = None) -> None:
        stored = [*parts.parameters.values(), *parts.buffers.values()]
        # Not every object: one may be a trainer, and lead to a whole data set.
        super().__init__([*stored, *map(vars, parts.modules.values())], SimpleNamespace)
        self._global = torch.get_rng_state(), random.getstate(), np.random.get_state()
        self._devices = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in {t.device for t in stored + tensors_in(batch) if not t.is_cpu}
        }

    def reseed(self, seed: int) -> None:
        """Seed torch on the CPU and the other devices, which ``restore`` undoes."""
        torch.default_generator.manual_seed(seed)
        for device in self._devices:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)

    def restore(self, keep: Collection[int] = ()) -> None:
        """Put everything back, except the values whose ``memory`` is in ``keep``."""
        super().restore(keep)
        torch.clear_autocast_cache()  # It would go on serving the weights just undone.
        of_torch, of_python, of_numpy = self._global
        torch.set_rng_state(of_torch)
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)


def _members(container: Any) -> list[Any]:
    return (
        [*container, *container.values()]
        if isinstance(container, dict)
        else [*container]
    )


def _refill(container: Any, members: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        half = len(members) // 2
        container.update(dict(zip(members[:half], members[half:], strict=True)))
    else:
        (container.update if isinstance(container, set) else container.extend)(members)


def _is_a_result(tensor: Tensor) -> bool:
    """Say whether a tensor has a graph, and plain memory of its own."""
    borrows = tensor._base is not None
    return not (tensor.is_leaf or borrows or tensor.is_nested or wrapped(tensor))


def _cut_loose(tensor: Tensor) -> bool:
    """Drop the graph that a change in place gave a tensor; say whether it has none."""
    if not tensor.is_leaf and tensor._base is None:
        tensor.detach_()
    return tensor.is_leaf


def rewritten(data: Tensor, values: Tensor) -> Tensor:
    """Write values back if that can be done in place; return what holds them."""
    if data.layout != torch.strided or data.is_quantized:
        return values
    if 0 in data.stride() and not data.is_contiguous():
        return data  # An expanded tensor cannot be written to, by the model or by us.
    if not data.is_inference():
        return data.copy_(values)
    with torch.inference_mode():
        return data.copy_(values)


@contextmanager
def preserved(parts: Parts, batch: Any = None) -> Iterator[Snapshot]:
    """Restore the model and the random generators on leaving, even after an error."""
    snapshot = Snapshot(parts, batch)
    try:
        snapshot.hide_gradients()
        yield snapshot
    finally:
        snapshot.restore()


@contextmanager
def borrowed(batch: Any, linked: bool = False) -> Iterator[Any]:
    """Lend a batch with copies of its tensors, then restore any other object in it.

    If ``linked``, gradients reach each leaf that wants them, as an input penalty needs.
    """

    def is_cut_off(tensor: Tensor) -> bool:
        return not (linked and tensor.is_leaf and tensor.requires_grad)

    def copied(tensor: Tensor) -> Tensor:
        if is_cut_off(tensor):
            return _private_copy(tensor)
        copy = tensor.clone()
        copy.retain_grad()  # A model that calls backward may read it, as of a leaf.
        return copy

    rest = _Contents([batch], object, [t for t in tensors_in(batch) if is_cut_off(t)])
    try:
        rest.hide_gradients()
        yield map_tensors(copied, batch)
    finally:
        rest.restore()


def _private_copy(tensor: Tensor) -> Tensor:
    copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    # Only a leaf can have its flag set, and only a non-leaf can be changed in place.
    return copy if tensor.is_leaf else copy.clone()
