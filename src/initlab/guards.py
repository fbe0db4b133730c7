"""Take a model and a batch apart, and refuse those that cannot be measured."""

import copy
import dataclasses
import gc
import sys
import warnings
from collections.abc import (
    Callable,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
)
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.utils import parametrize

_TENSORS = {Tensor, nn.Parameter}
SCALARS = {type(None), bool, int, float, str}
_SEQUENCES = (tuple, list)


class Parts(NamedTuple):
    """A model's modules and tensors by name. Walking a deep model takes time."""

    modules: dict[str, nn.Module]
    parameters: dict[str, Tensor]
    buffers: dict[str, Tensor]


def parts_of(model: object) -> Parts:
    """List a model's parts; raise unless it is a module whose tensors hold values."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if parametrize._cache_enabled:
        raise ValueError(
            "the weights would come from a cache, and be left in it: "
            "call this outside parametrize.cached()"
        )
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
    # So may a table with rows and no columns, beside other features.
    if (
        tensors
        and tensors[0].numel() == 0
        and (len(tensors[0]) == 0 or not any(map(Tensor.numel, tensors)))
    ):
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


def opaque(tensor: Tensor) -> bool:
    """Say whether a frozen tensor brings its own kernels, as a quantized weight does.

    It may support nothing but its layer's product, so it is neither read nor copied.
    """
    own_kernels = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return own_kernels and not tensor.requires_grad


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor of which this one is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def mapped(tensor: Tensor) -> bool:
    """Say whether a tensor is one slice under ``vmap``, and so cannot be read."""
    return torch.func.debug_unwrap(tensor).dim() > tensor.dim()


def wrapped(tensor: Tensor) -> bool:
    """Say whether a tensor belongs to a ``torch.func`` transform, such as ``grad``."""
    return torch.func.debug_unwrap(tensor) is not tensor


def tensors_in(value: object) -> list[Tensor]:
    """List the tensors in tuples, lists, mappings, dataclasses and distributions."""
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
        elif type(part) not in SCALARS:
            found += tensors_in(part)
    return found


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Rebuild a nested value with ``function`` applied to each tensor in it.

    A tensor that occurs twice is mapped once, so ``query is key`` stays true.
    """
    distinct = {id(tensor): tensor for tensor in tensors_in(value)}
    results = {key: function(tensor) for key, tensor in distinct.items()}

    def rebuild(part: Any) -> Any:
        if isinstance(part, Tensor):
            return results[id(part)]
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
    if isinstance(value, Distribution):
        return vars(value)
    if isinstance(value, type) or not dataclasses.is_dataclass(value):
        return {}
    return {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
