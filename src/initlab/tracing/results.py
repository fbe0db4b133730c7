"""Find the recorded call that made a tensor."""

import weakref

from torch import Tensor

from initlab.tracing.calls import Call


class Results:
    """The calls' results and their rearrangements, while the model holds them."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Tensor], int, Call, bool]] = {}

    def note(self, call: Call, result: Tensor, rearranged: bool = False) -> None:
        """Remember which call made a tensor."""
        entry = weakref.ref(result), result._version, call, rearranged
        self._known[id(result)] = entry

    def follow(self, tensor: Tensor, rearranged: object) -> None:
        """Credit a view of a whole result to the same call."""
        if isinstance(rearranged, Tensor) and rearranged is not tensor:
            call = self.call_behind(tensor, rearranged=True)
            if call and rearranged.numel() == tensor.numel():
                self.note(call, rearranged, rearranged=True)

    def call_behind(
        self, tensor: Tensor, *, rearranged: bool = False, overwritten: bool = False
    ) -> Call | None:
        """Return a tensor's call; the flags allow for what may have happened since."""
        if id(tensor) not in self._known:
            return None
        reference, version, call, moved = self._known[id(tensor)]
        usable = (rearranged or not moved) and (
            overwritten or version == tensor._version
        )
        return call if reference() is tensor and usable else None
