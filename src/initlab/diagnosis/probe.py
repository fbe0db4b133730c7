"""One forward and backward pass, as training would make it."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from initlab.diagnosis.checkpoints import never_reentrant, replayed
from initlab.diagnosis.evidence import Pass
from initlab.diagnosis.graph import crossings, faint_output, heights
from initlab.diagnosis.keeping import Keeper
from initlab.diagnosis.objective import (
    Loss,
    Objective,
    float_tensors,
    plain_objective,
    recorded_objective,
)
from initlab.diagnosis.outputs import growth, only_masked
from initlab.diagnosis.targets import distant_targets
from initlab.guards import Parts, opaque, tensors_in, uncompiled
from initlab.snapshots import borrowed
from initlab.tracing import Call, Recorder, norm
from initlab.tracing.sizes import MASKED

OPENING = 1e-4  # Too small to alter a gradient that has another way round.


class Probe:
    """Runs one model on one batch, as training would.

    Attributes:
        norms: The norm of each parameter, as the model was given; one if unreadable.
    """

    def __init__(
        self, parts: Parts, batch: Any, loss: Loss | None, keeper: Keeper
    ) -> None:
        self.parts, self.batch, self.loss = parts, batch, loss
        self._penalized = False
        self._keeper = keeper
        if any(parameter.is_inference() for parameter in parts.parameters.values()):
            raise ValueError("the model was built in inference mode and cannot train")
        named = parts.parameters.items()
        self.norms = {name: 1.0 if opaque(p) else norm(p) for name, p in named}
        if not all(module.training for module in parts.modules.values()):
            parts.modules[""].train()

    def gradients(self, wanted: dict[str, Tensor]) -> dict[str, Tensor]:
        """Run a plain pass; return the gradients that are not zero."""
        if self._penalized:  # Only a recorded pass can leave the penalties out.
            return self.watch(wanted)[1]
        with self._forward(uncompiled()) as output:
            found, _ = plain_objective(output, self.loss).gradients(
                wanted, self._keeper
            )
        return {name: g for name, g in found.items() if g is not None and norm(g)}

    def watch(
        self, wanted: dict[str, Tensor], only: int | None = None
    ) -> tuple[Pass, dict[str, Tensor]]:
        """Run a recorded pass; return it, and the gradients that are not zero.

        Args:
            wanted: The parameters whose gradients to find.
            only: The place of one output, from which alone to go backward.
        """
        recorder = Recorder(self.parts, [n for n, v in self.norms.items() if v == 0])
        with (
            replayed(self.parts, recorder),
            self._forward(recorder.watching()) as output,
        ):
            objective, tensors = recorded_objective(output, self.loss, recorder)
            if only is not None:
                objective = Objective([tensors[only]], False)
            ends, is_loss = objective
            outputs = recorder.watch_outputs(tensors)
            scores = [t for t in tensors if t.numel() > 1 and t.requires_grad]
            asked = scores if is_loss else []
            errors = distant_targets(ends[0], asked) if asked else None
            spoiled = recorder.penalties.non_finite_gradients(wanted)
            with _zeros_opened(recorder) as opened:
                also = asked + recorder.sequences
                found, slopes = objective.gradients(wanted, self._keeper, also)
        found |= spoiled
        self._penalized |= bool(recorder.penalties.found)
        sizes = {name: None if g is None else norm(g) for name, g in found.items()}

        calls = recorder.calls
        products = [call for call in calls if call.fan_in]
        # Huge negative outputs come from a mask, unless the last layer made them.
        masks = all(call.size.rms < -MASKED / 10 for call in products[-1:])
        finite = all(math.isfinite(norm(end)) for end in ends) or (
            not is_loss and masks and all(map(only_masked, ends))
        )
        used = [(t, g) for t, g in zip(asked, slopes, strict=False) if g is not None]
        scores = [t for t, _ in used] if is_loss else scores
        scores = scores or tensors_in(recorder.last_product)
        roots = [end.grad_fn for end in ends]
        unreached: set[Call] = set()
        if None in sizes.values():
            every_root = [tensor.grad_fn for tensor in float_tensors(output)] + roots
            unreached = {*calls} - crossings(every_root, calls).keys()
        severed = crossings(recorder.severed, unreached) if unreached else {}
        behind_zeros = crossings(roots, calls, opened) if opened else {}
        depths = crossings(roots, products, products)
        run = Pass(
            calls=calls,
            depths=depths,
            heights=heights(roots, calls, depths),
            unreached=unreached,
            detached={call for call in unreached if call in severed or not call.node},
            opened=opened,
            hidden={call for call, zeros in behind_zeros.items() if zeros},
            outputs=outputs,
            faint=faint_output(outputs, depths),
            scores=[tensor.detach() for tensor in scores],
            masks=masks,
            growth=growth(ends[0], used),
            residuals=used[0][1] if used else None,
            errors=errors,
            finite=finite,
            gradients=sizes,
            unmeasured=recorder.unmeasured,
            noisy=recorder.noisy,
            time_first=recorder.examples.time_first,
        )
        for call in [*calls, *outputs]:
            call.node = None  # Node and hook refer to each other, and would never go.
        return run, {n: g for n, g in found.items() if g is not None and sizes[n]}

    def watch_one(self, place: int, wanted: dict[str, Tensor]) -> Pass:
        """Run a recorded pass back from one output; keep the calls that lead to it."""
        run, _ = self.watch(wanted, only=place)
        return replace(run, calls=[c for c in run.calls if c.gradient is not None])

    @contextmanager
    def _forward(self, watching: AbstractContextManager[None]) -> Iterator[object]:
        torch.clear_autocast_cache()  # It would serve the weights before a trial step.
        lent = borrowed(self.batch, linked=self.loss is not None)
        with lent as (args, kwargs), never_reentrant():
            with watching:
                output = self.parts.modules[""](*args, **kwargs)
            yield output


@contextmanager
def _zeros_opened(recorder: Recorder) -> Iterator[dict[Call, float]]:
    """Let the backward pass through each zero weight that a first step would move.

    Such a weight is filled with faint noise after the forward pass. What lies behind
    it then gets a gradient now, and not in one more pass for each zero in a row.
    """
    # Noise would part identical units, as a real step would not.
    clones = any(call.units is not None and call.spread for call in recorder.calls)
    opened, filled = {}, []
    for call, zero in recorder.blockers.items():
        if zero.requires_grad and 0 not in zero.stride() and not clones:
            opened[call] = max(OPENING, torch.finfo(zero.dtype).tiny ** 0.5)
            std = opened[call] / math.sqrt(call.fan_in or 1)
            filled.append(zero.data.normal_(0, std))
    yield opened
    for values in filled:
        values.zero_()
