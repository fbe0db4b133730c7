"""Where the recorded calls lie in the autograd graph."""

from collections import deque
from collections.abc import Collection, Iterable
from typing import Any

from initlab.tracing import Call


def crossings(
    roots: Iterable[object], calls: Iterable[Call], counted: Collection[Call] = ()
) -> dict[Call, int]:
    """Map each call behind ``roots`` to the fewest ``counted`` calls in between."""
    tolls = {call.node for call in counted}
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
    return {call: fewest[call.node] for call in calls if call.node in fewest}
