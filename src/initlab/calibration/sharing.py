"""Choose one factor for a weight that several calls share.

Such a weight is normally calibrated at its first call. Two cases need more:

* An embedding tied to the output layer. Unit-variance rows would give logits whose
  variance is the width, so the output layer decides.
* A layer whose later calls drift far from one, or whose first call reads a learned
  state and not the batch. Its calls on the batch are balanced around one.

In both the factor changes the input of the very calls that it is judged by, so it is
found by iteration, one step per forward pass.
"""

import math
from collections.abc import Hashable, Mapping
from statistics import fmean

import numpy as np

from initlab.calibration.moments import factor_for, mean_square
from initlab.calibration.sweep import CODEBOOK, Layer

DRIFT = 100  # A later call's variance may be this far from one: tenfold in size.
TOLERANCE = 0.02  # On the logarithm of a variance.
LONGEST_STEP = 3.0  # On the logarithm of a factor.


class Sharing:
    """Broyden's method on the logarithms of the shared weights' factors.

    Attributes:
        held: The places of the handles under its control.
    """

    def __init__(self) -> None:
        self.held: set[Hashable] = set()
        self._sought: list[Hashable] = []
        self._slopes = np.empty((0, 0))
        self._errors = self._step = np.empty(0)

    def adjust(self, layers: Mapping[Hashable, Layer]) -> None:
        """Correct the factors of the shared layers, after a pass."""
        if not self._sought and all(len(one.uses) < 2 for one in layers.values()):
            return
        sought = [
            key
            for key, layer in layers.items()
            if _judged(layer) and (key in self._sought or _needs_search(layer))
        ]
        shared = [layers[key] for key in sought]
        errors = np.array([fmean(map(math.log, _judged(layer))) for layer in shared])
        if sought != self._sought:
            # With n calls in a chain, the mean log variance has a slope of n + 1.
            self._slopes = np.diag([len(_judged(layer)) + 1.0 for layer in shared])
        elif self.moved:
            surprise = errors - self._errors - self._slopes @ self._step
            self._slopes += np.outer(surprise, self._step) / (self._step @ self._step)
        step = np.zeros(len(sought))
        if (abs(errors) > TOLERANCE).any():
            step = -np.linalg.lstsq(self._slopes, errors)[0]
            step /= max(1, abs(step).max() / LONGEST_STEP)
        for layer, change in zip(shared, step, strict=True):
            layer.factor *= math.exp(change)
        self._sought, self._errors, self._step = sought, errors, step
        self.held = set(sought)
        for key, layer in layers.items():
            if (leader := _leader(layer, shared)) is not None:
                target = mean_square(leader.handle) * leader.factor**2
                excess = mean_square(layer.handle) / target
                layer.factor = factor_for(excess, layer.handle.dtype) or 1.0
                self.held.add(key)

    @property
    def moved(self) -> bool:
        """Whether the last adjustment changed a factor."""
        return bool(self._step.any())

    def note(self, key: Hashable, layer: Layer) -> str:
        """Say how a layer's factor was chosen, unless it has one plain call."""
        calls = len(layer.uses)
        if _is_tied_table(layer):
            return "an embedding tied to an output layer, calibrated at that layer"
        if key in self._sought:
            mixed = len({use.learned for use in layer.uses}) > 1
            which = " on the batch" * mixed
            return f"called {calls} times; the variances' geometric mean{which} is one"
        if key in self.held:
            return "given the size of the tied embedding"
        reused = calls > 1 and layer.aim != CODEBOOK
        return f"called {calls} times; calibrated at the first" if reused else ""


def _is_tied_table(layer: Layer) -> bool:
    if all(layer.lookups) or not any(u.lookup and not u.learned for u in layer.uses):
        return False
    # A codebook's product comes before its lookup, and an output layer's after.
    return layer.aim != CODEBOOK or layer.lookups[0] or not layer.lookups[-1]


def _judged(layer: Layer) -> list[float]:
    """Return the variances that a shared factor is judged by."""
    uses = [use for use in layer.uses if use.variance > 0 and not use.lookup]
    return [u.variance for u in [u for u in uses if not u.learned] or uses]


def _needs_search(layer: Layer) -> bool:
    drifts = any(not 1 / DRIFT < measured < DRIFT for measured in _judged(layer))
    misled = layer.uses[0].learned and not all(use.learned for use in layer.uses)
    return ((drifts or misled) and layer.aim != CODEBOOK) or _is_tied_table(layer)


def _leader(layer: Layer, shared: list[Layer]) -> Layer | None:
    """Find a tied table to whose rows this table's rows may be added.

    Position embeddings at unit variance would drown the much smaller tied tokens.
    """
    if not layer.lookups or not all(layer.lookups):
        return None
    width = layer.handle.shape[-1]
    tied = (other for other in shared if _is_tied_table(other))
    return next((other for other in tied if other.handle.shape[-1] == width), None)
