"""Refuse a model or batch that cannot be measured, and undo what measuring changes."""

import copy
import dataclasses
import gc
import random
import sys
import warnings
from collections.abc import (
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
)
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

_TENSORS = {Tensor, nn.Parameter}
_SCALARS = {type(None), bool, int, float, str}
_SEQUENCES = (tuple, list)
_CONTAINERS = (dict, list, set)


class Parts(NamedTuple):
    """A model's modules and tensors by name. Walking a deep model takes time."""

    modules: dict[str, nn.Module]
    parameters: dict[str, Tensor]
    buffers: dict[str, Tensor]


def parts_of(model: object) -> Parts:
    """List a model's parts; raise unless it is a module whose tensors hold values."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    parts = Parts(
        dict(model.named_modules()),
        dict(model.named_parameters()),
        dict(model.named_buffers()),
    )
    for name, tensor in chain(parts.parameters.items(), parts.buffers.items()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"{name} is lazy and has no values yet: "
                "run one forward pass, initialize the model, then try again"
            )
        if tensor.is_meta:
            raise ValueError(
                f"{name} is on the meta device and has no values: "
                "call to_empty, initialize the model, then try again"
            )
    return parts


def check_batch(args: tuple[object, ...], kwargs: Mapping[str, object]) -> None:
    """Raise if the arguments of a call hold no examples."""
    tensors = tensors_in((args, kwargs))
    if any(tensor.is_meta for tensor in tensors):
        raise ValueError("the batch is on the meta device and has no values")
    # Only the first tensor: a later one, such as a cache, may rightly be empty.
    if tensors and tensors[0].numel() == 0:
        raise ValueError(f"the batch is empty: its shape is {tuple(tensors[0].shape)}")


@contextmanager
def collector_paused() -> Iterator[None]:
    """Spare a deep model's many records the collections that would free nothing."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run a compiled model as plain Python, where its operations can be watched."""
    # Asking for eager mode would import the compiler, which takes seconds.
    if "torch._dynamo" not in sys.modules:
        yield
        return
    with torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
        yield


def tensors_in(value: object) -> list[Tensor]:
    """List the tensors inside nested tuples, lists, mappings and dataclasses."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, _SEQUENCES):
        parts: Iterable[Any] = value
    elif isinstance(value, Mapping):
        parts = value.values()
    else:
        parts = _fields(value).values()
    found = []
    for part in parts:
        # This runs for every torch call, so the usual arguments skip the recursion.
        if type(part) in _TENSORS:
            found.append(part)
        elif type(part) not in _SCALARS:
            found += tensors_in(part)
    return found


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Rebuild a nested value with ``function`` applied to each tensor in it.

    A tensor that occurs twice is mapped once, so ``query is key`` stays true.
    """
    distinct = {id(tensor): tensor for tensor in tensors_in(value)}
    mapped = {key: function(tensor) for key, tensor in distinct.items()}

    def rebuild(part: Any) -> Any:
        if isinstance(part, Tensor):
            return mapped[id(part)]
        if isinstance(part, tuple | list):
            items = [rebuild(item) for item in part]
            if all(new is old for new, old in zip(items, part, strict=True)):
                return part
            return getattr(part, "_make", type(part))(items)  # _make: named tuples.
        if not tensors_in(part):
            return part
        if isinstance(part, Mapping):
            twin = copy.copy(part) if isinstance(part, MutableMapping) else {}
            for key, item in part.items():
                twin[key] = rebuild(item)
            return twin
        record = copy.copy(part)
        for name, item in _fields(part).items():
            object.__setattr__(record, name, rebuild(item))  # It may be frozen.
        return record

    return rebuild(value)


def _fields(value: object) -> dict[str, object]:
    if isinstance(value, type) or not dataclasses.is_dataclass(value):
        return {}
    return {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}


def memory(tensor: Tensor) -> int:
    """Identify the storage that a tensor shares with its views and its ties."""
    dense = tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if dense else id(tensor)


class Snapshot:
    """A model's state and the random generators' at one moment.

    It covers the values of parameters, buffers and plain tensor attributes, each
    ``.grad`` and ``requires_grad``, and every module's attributes, which include
    its mode and its hooks. It holds one copy of the model's tensors.
    """

    def __init__(self, parts: Parts) -> None:
        attributes = [vars(module) for module in parts.modules.values()]
        values = list(chain.from_iterable(own.values() for own in attributes))
        # A module keeps its parameters, buffers, children and hooks in such dicts.
        containers: list[Any] = [v for v in values if isinstance(v, _CONTAINERS)]
        self._empty = [container for container in containers if not container]
        self._filled = [(c, c.copy()) for c in filter(None, attributes + containers)]
        kinds = set(map(type, values))
        kinds = {kind for kind in kinds if issubclass(kind, Tensor | torch.Generator)}
        members = [value for value in values if type(value) in kinds] if kinds else []
        generators = [m for m in members if isinstance(m, torch.Generator)]
        plain = (member for member in members if isinstance(member, Tensor))
        stored = chain(parts.parameters.values(), parts.buffers.values(), plain)
        tensors = {id(tensor): tensor for tensor in stored}
        self._tensors = [
            (t, data := t.data, data.clone(), t.grad, t.requires_grad)
            for t in tensors.values()
            if t.is_leaf
        ]
        self._generators: list[tuple[Callable[[Any], object], Any]] = [
            (torch.set_rng_state, torch.get_rng_state()),
            (random.setstate, random.getstate()),
            (np.random.set_state, np.random.get_state()),
            *((m.set_state, m.get_state()) for m in generators),
        ]
        self._devices = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in {tensor.device for tensor in tensors.values()}
            if device.type not in ("cpu", "meta")
        }

    def restore(self, keep: Collection[int] = ()) -> None:
        """Put everything back, except the values whose ``memory`` is in ``keep``."""
        for container in filter(None, self._empty):
            container.clear()
        for container, contents in self._filled:
            container.clear()
            (container.extend if isinstance(contents, list) else container.update)(
                contents
            )
        for tensor, data, values, grad, requires_grad in self._tensors:
            if not keep or memory(data) not in keep:
                # Through .data, so that a graph built earlier can still run backward.
                tensor.data = _refilled(data, values)
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad = requires_grad
            if tensor.grad is not grad:
                tensor.grad = grad
        for set_state, state in self._generators:
            set_state(state)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)


def _refilled(data: Tensor, values: Tensor) -> Tensor:
    if data.layout != torch.strided or data.is_quantized:
        return values
    if 0 in data.stride() and not data.is_contiguous():
        return data  # An expanded tensor cannot be written to, by the model or by us.
    if not data.is_inference():
        return data.copy_(values)
    with torch.inference_mode():
        return data.copy_(values)


@contextmanager
def preserved(parts: Parts) -> Iterator[None]:
    """Restore the model and the random generators on leaving, even after an error."""
    snapshot = Snapshot(parts)
    try:
        yield
    finally:
        snapshot.restore()
