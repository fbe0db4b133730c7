"""Make a checkpointed block, when it runs again, do what it did the first time."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from threading import get_ident
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils import checkpoint as of_torch
from torch.utils._python_dispatch import _disable_current_modes

from initlab.guards import Parts
from initlab.tracing.recorder import Recorder, Replay


def never_reentrant() -> AbstractContextManager[object]:
    """Replace the reentrant checkpoint, which hides its graph and writes ``.grad``."""
    return patch.object(of_torch.CheckpointFunction, "apply", _checkpoint)


def _checkpoint(run: Callable[..., Any], keep_rng: bool, *args: Any) -> Any:
    # Like the original, give no gradient to a block whose inputs need none.
    needed = any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
    with torch.set_grad_enabled(needed and torch.is_grad_enabled()):
        return of_torch.checkpoint(
            run, *args, use_reentrant=False, preserve_rng_state=keep_rng
        )


def replayed(parts: Parts, recorder: Recorder) -> AbstractContextManager[object]:
    """Have each block recomputed as it was recorded, with its zero weights at zero.

    A recorder alters dropout, noise and recurrent layers, and by the time of the
    backward pass those zeros have been filled with noise.
    """
    # Torch has no public way to reach the function that it keeps for later.
    original = of_torch._checkpoint_without_reentrant_generator
    thread = get_ident()

    def stand_in(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def again(*args: Any, **kwargs: Any) -> Any:
            with _at_zero(zeros), Replay(parts, shared).watching():
                return run(*args, **kwargs)

        earlier_zeros, earlier_draws = len(recorder.blockers), len(recorder.shared)
        zeros: list[Tensor] = []
        shared: list[torch.Size] = []
        yield from original(again if get_ident() == thread else run, *args, **kwargs)
        zeros += islice(recorder.blockers.values(), earlier_zeros, None)
        shared += recorder.shared[earlier_draws:]

    return patch.object(of_torch, original.__name__, stand_in)


@contextmanager
def _at_zero(weights: list[Tensor]) -> Iterator[None]:
    # A selective checkpoint would refuse operations that the first run did not have.
    with _disable_current_modes():
        filled = [(w.data, w.data.clone()) for w in weights if w.data.any()]
        for values, _ in filled:
            values.zero_()
    try:
        yield
    finally:  # A block is stopped by an exception once it has yielded enough.
        with _disable_current_modes():
            for values, noise in filled:
                values.copy_(noise)
