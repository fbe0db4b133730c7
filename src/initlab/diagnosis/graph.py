"""Where the recorded calls lie in the autograd graph."""

from collections import deque
from collections.abc import Collection, Iterable
from itertools import accumulate
from typing import Any

from initlab.diagnosis.thresholds import LEVERAGE
from initlab.tracing import Call


def crossings(
    roots: Iterable[object], calls: Iterable[Call], counted: Collection[Call] = ()
) -> dict[Call, int]:
    """Map each call behind ``roots`` to the fewest ``counted`` calls in between."""
    fewest = nodes_behind(roots, {call.node for call in counted})
    return {call: fewest[call.node] for call in calls if call.node in fewest}


def nodes_behind(
    roots: Iterable[object], tolls: Collection[object] = ()
) -> dict[object, int]:
    """Map each node behind ``roots`` to the fewest ``tolls`` in between."""
    fewest: dict[object, int] = {}
    pending: deque[tuple[Any, int]] = deque((root, 0) for root in roots)
    while pending:
        node, paid = pending.popleft()
        if node is not None and node not in fewest:
            fewest[node] = paid
            for parent, _ in node.next_functions:
                # Free steps go to the front, so that nodes are met in order of cost.
                if node in tolls:
                    pending.append((parent, paid + 1))
                else:
                    pending.appendleft((parent, paid))
    return fewest


def heights(
    roots: Iterable[object], calls: list[Call], depths: dict[Call, int]
) -> dict[Call, int]:
    """Map each call to the most weight layers on any path that ends with it.

    Calls in a row differ in this, and those of towers side by side do not.
    """
    if len({*depths.values()}) == len(depths):  # One chain, which needs no walk.
        return dict(
            zip(calls, accumulate(int(c in depths) for c in calls), strict=True)
        )
    layers = {call.node for call in depths}
    most: dict[object, int] = {None: 0}
    pending: list[tuple[Any, list[object] | None]] = [(root, None) for root in roots]
    while pending:
        node, parents = pending.pop()
        if parents is not None:
            most[node] = (node in layers) + max(
                map(most.__getitem__, parents), default=0
            )
        elif node not in most:
            parents = [parent for parent, _ in node.next_functions]
            pending.append((node, parents))
            pending += [(parent, None) for parent in parents if parent not in most]
    return {call: most.get(call.node, 0) for call in calls}


def faint_output(outputs: list[Call], depths: dict[Call, int]) -> int | None:
    """Find, among several outputs, one whose last layers get little that varies.

    The others would hide it from a measure of the whole model.
    """
    if len(outputs) < 2:
        return None
    heads = last_layers(depths)
    if min(map(varying_share, heads), default=1) >= LEVERAGE.warning:
        return None
    shares = {}
    for place, output in enumerate(outputs):
        behind = crossings([output.node], depths, depths) if output.gradient else {}
        last = last_layers(behind)
        # An output that no data reach, such as a learned prior, is rightly constant.
        if last != heads and any(map(varying_share, behind)):
            shares[place] = max(map(varying_share, last))
    faint = [place for place, share in shares.items() if share < LEVERAGE.warning]
    return min(faint, key=shares.__getitem__, default=None)


def last_layers(depths: dict[Call, int]) -> list[Call]:
    """Pick the calls that have no other between them and the roots."""
    return [call for call, depth in depths.items() if depth == 0]


def varying_share(call: Call) -> float:
    """Return the variation of a layer's input, beside that input's size or a bias's."""
    rms, variation = call.source or (1.0, None)
    return 1.0 if variation is None else variation / max(1.0, rms)
