"""What can be learned about a model's tensors without running it."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor, nn

from initlab.calibration.origins import Origins, place
from initlab.guards import Parts

_STOCK_LAYERS = nn.Linear, nn.Bilinear, nn.modules.conv._ConvNd, nn.MultiheadAttention


class Inventory:
    """A model's tensors, with their names, ties and frozen parts.

    Attributes:
        names: Each parameter's name, by its id.
        parameters: The parameters, in the same order.
        matrices: How many of them have two axes or more.
        attributes: Each tensor that a module keeps as a plain attribute.
        origins: The parameters, the buffers and those attributes, before any pass.
        custom_layers: Modules that own a matrix and have a forward of their own.
        hand_written: Whether any module has a forward of its own.
        generators: The places of the handles that a pass has shown to make weights.
        codebooks: The ids of the tables that one has shown to be searched.
        tables: The matrices of the embedding modules, by id.
        undivided: The ids of the parameters whose slices must share one factor.
    """

    def __init__(self, parts: Parts) -> None:
        named = parts.parameters
        self.names = {id(parameter): name for name, parameter in named.items()}
        self.parameters: list[Tensor] = list(named.values())
        self.matrices = sum(parameter.dim() > 1 for parameter in self.parameters)
        self._modules = list(parts.modules.values())
        owned = [vars(module) for module in self._modules]
        kinds = set(map(type, chain.from_iterable(map(dict.values, owned))))
        kinds = {kind for kind in kinds if issubclass(kind, Tensor)}
        self.attributes = [
            (module, name)
            for module in (self._modules if kinds else ())
            for name, value in vars(module).items()
            if type(value) in kinds
        ]
        plain = (getattr(module, name) for module, name in self.attributes)
        self.origins = Origins(self.parameters, [*parts.buffers.values(), *plain])
        custom = {n: m for n, m in parts.modules.items() if _is_custom(m)}
        self.custom_layers = {n: m for n, m in custom.items() if _owns_a_matrix(m)}
        self.hand_written = bool(custom)
        self.generators: set[Hashable] = set()
        self.codebooks: set[int] = set()
        embeddings = (m for m in self._modules if isinstance(m, nn.Embedding))
        tables = (p for m in embeddings for p in m.parameters(False) if p.dim() == 2)
        self.tables: dict[int, Tensor] = {id(table): table for table in tables}
        self.undivided = {*self.tables}
        # Noted now, because a model may give a parameter new memory as it runs.
        self._places = {id(p): place(p) for p in self.parameters if _dense(p)}
        self._frozen = [p for p in self.parameters if not p.requires_grad]
        self._frozen_starts = {p.data_ptr() for p in self._frozen if _dense(p)}

    def parameter_of(self, handle: Tensor) -> Tensor:
        """Return the parameter that a handle is, or is a slice of."""
        if id(handle) in self.names:
            return handle
        return next(p for p in self.parameters if _dense(p) and _holds(p, handle))

    def widened(self, handle: Tensor) -> Tensor:
        """Return a handle, or its whole parameter if that must keep one factor."""
        parameter = self.parameter_of(handle)
        return parameter if id(parameter) in self.undivided else handle

    def overlapping(self, handles: Collection[Tensor]) -> set[int]:
        """Return the ids of the parameters of which two handles share an entry."""
        slices = defaultdict(list)
        for handle in () if self.names.keys() >= {*map(id, handles)} else handles:
            slices[id(self.parameter_of(handle))].append(handle)
        return {key for key, parts in slices.items() if _overlap(parts)}

    def place_of(self, handle: Tensor) -> Hashable:
        """Return the key under which a handle and its ties count as one."""
        return self._places.get(id(handle)) or place(handle)

    def name_of(self, handle: Tensor) -> str:
        """Return the name of a handle's parameter."""
        return self.names[id(self.parameter_of(handle))]

    def trainable(self, handles: Sequence[Tensor]) -> Sequence[Tensor]:
        """Leave out the handles that are frozen."""
        return (
            [h for h in handles if not self.is_frozen(h)] if self._frozen else handles
        )

    def is_frozen(self, handle: Tensor) -> bool:
        """Say whether a handle's parameter, or one on the same memory, is frozen."""
        parameter = self.parameter_of(handle)
        return not parameter.requires_grad or (
            _dense(parameter) and parameter.data_ptr() in self._frozen_starts
        )

    @cached_property
    def stock(self) -> set[int]:
        """The ids of the parameters of torch's own layers."""
        layers = (m for m in self._modules if isinstance(m, _STOCK_LAYERS))
        return {id(p) for m in layers if not _is_custom(m) for p in m.parameters()}

    @cached_property
    def tied_widths(self) -> set[int]:
        """The widths of the trainable embeddings that are also a Linear's weight."""
        linears = (m for m in self._modules if self.tables and isinstance(m, nn.Linear))
        heads = {id(p) for linear in linears for p in linear.parameters()}
        tied = (table for key, table in self.tables.items() if key in heads)
        return {table.shape[1] for table in tied if table.requires_grad}

    @cached_property
    def addable(self) -> set[int]:
        """The ids of the tables that could drown no frozen one, if added to it."""
        frozen = {t.shape[1] for t in self.tables.values() if not t.requires_grad}
        return {key for key, t in self.tables.items() if t.shape[1] not in frozen}


def _is_custom(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return False  # It takes no hooks.
    return not str(getattr(module.forward, "__module__", "")).startswith("torch.nn.")


def _owns_a_matrix(module: nn.Module) -> bool:
    return any(p.dim() > 1 for p in module.parameters(recurse=False))


def _dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided


def _overlap(slices: list[Tensor]) -> bool:
    if len(slices) < 2:
        return False
    entries = slices[0].untyped_storage().nbytes() // slices[0].itemsize
    used = torch.zeros(entries, dtype=torch.bool, device="cpu")
    for part in slices:
        used.as_strided(part.shape, part.stride(), part.storage_offset()).fill_(True)
    return int(used.count_nonzero()) < sum(part.numel() for part in slices)


def _holds(parameter: Tensor, part: Tensor) -> bool:
    return 0 <= part.data_ptr() - parameter.data_ptr() < parameter.nbytes
