"""Units that start as clones, and layers that start as copies."""

import math
from collections import defaultdict
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from initlab.diagnosis import thresholds
from initlab.diagnosis.evidence import Evidence, Pass
from initlab.diagnosis.report import Finding, count, owner, severity_of, some
from initlab.tracing import Call, measurable
from initlab.tracing.sizes import real


def symmetric(evidence: Evidence) -> Finding | None:
    """Find hidden units that share their incoming and their outgoing weights."""
    start = evidence.start
    layers = [c for c in start.depths if start.gradients.keys() & evidence.matrices(c)]
    alike = _constant_layers(layers, evidence), _one_sided_layers(layers, evidence)
    found = filter(None, [_clones(evidence), *alike])
    return max(found, key=lambda finding: finding.severity == "error", default=None)


def cancelled(evidence: Evidence) -> bool:
    """Say whether the signal ends at a constant layer, as when LayerNorm centres it."""
    run = evidence.woken
    for call in run.products:  # The weight itself may have been centred.
        ends = call.size.variation == 0 and call.source and call.source.variation
        if ends and _is_constant_layer(call, evidence):
            return True
    for before, call in pairwise(run.calls):
        if call.size.rms == 0 < before.size.rms:
            by_a_zero = call.weights and not evidence.norms[call.weights[0]]
            return not by_a_zero and _is_constant_layer(before, evidence)
    return False


def _clones(evidence: Evidence) -> Finding | None:
    """Find hidden units with the same value and the same gradient on every example.

    Equal values come from equal incoming weights, and equal gradients from equal
    outgoing weights. Such units get equal updates, and so stay equal.
    """
    woken = evidence.woken
    hidden: dict[Call, list[int]] = {}
    last: dict[Call, list[int]] = {}
    for call in woken.calls:
        if call.units is None or call.unit_gradients is None:
            continue
        if not any(woken.gradients.get(name) for name in call.weights):
            continue
        # A table's columns are hidden if a product sums them.
        summed = call.fan_in == 1 and all(
            o.shape[-1:] != call.shape[-1:] for o in woken.outputs
        )
        place = last if call in woken.heads and not summed else hidden
        place[call] = _group_sizes(call.units, call.unit_gradients)
    tied = []
    for call, groups in (hidden | last if _is_mixture(last) else hidden).items():
        units, distinct = sum(groups), len(groups)
        if distinct < units:
            few = distinct <= max(1, min(thresholds.FEW_UNITS, units / 4))
            most = 2 * units > call.shape[call.unit_axis]
            tied.append((few and most, call, units, distinct))
    if not tied:
        return None
    fatal, call, units, distinct = max(tied, key=lambda entry: entry[0])
    shared = "incoming and outgoing weights"
    if call in last:
        shared = "weights and their part in the loss"
    message = (
        f"{units} units act as {distinct}: they share their {shared}, so they get the "
        f"same updates ({count(len(tied), 'call')} affected)."
    )
    constant = (c for c in woken.products if _is_constant_layer(c, evidence))
    fix = _redraw([call, *(entry[1] for entry in tied), *constant], evidence)
    severity = severity_of(fatal)
    return Finding(
        "symmetric",
        severity,
        call.module,
        message,
        distinct,
        units,
        fix,
        "constant-init",
    )


def _is_mixture(heads: dict[Call, list[int]]) -> bool:
    """Tell a mixture's components from outputs that this batch happens to treat alike.

    Components come in groups of one size, whose gradients differ by more than a factor.
    """
    if len({size for groups in heads.values() for size in groups}) != 1:
        return False
    pulls = [c.unit_gradients.double() for c in heads if c.unit_gradients is not None]
    sketch = torch.cat(pulls).nan_to_num()
    return bool(torch.linalg.matrix_rank(sketch, rtol=thresholds.SAME_UNIT) > 1)


def _redraw(calls: list[Call], evidence: Evidence) -> str:
    names = some(name for call in calls for name in evidence.matrices(call))
    return f"draw {names} at random, with mean zero and variance near 1 / fan_in."


def _matrix(call: Call, evidence: Evidence) -> str:
    return max(call.weights, key=lambda name: evidence.parameters[name].numel())


@np.errstate(all="ignore")  # A sketch may hold infinities, of which NumPy would warn.
def _group_sizes(values: Tensor, gradients: Tensor) -> list[int]:
    """Sort the units that get a gradient into groups of equals, and count each."""
    # NumPy has cheaper calls than torch, and these arrays are tiny.
    sketch = torch.cat([gradients, values], 1).double().numpy()
    parts = [0, gradients.shape[1]]
    sketch = sketch[sketch[:, : parts[1]].any(1)]
    if len(sketch) < 2:
        return [1] * len(sketch)
    # Sorting brings equal units together, so only neighbours need comparing.
    sketch = sketch[(sketch / abs(sketch).max(0).clip(1e-300)).sum(1).argsort()]
    gaps = np.add.reduceat((sketch[1:] - sketch[:-1]) ** 2, parts, axis=1)
    sizes = np.add.reduceat(sketch[1:] ** 2, parts, axis=1)
    parted = (gaps > thresholds.SAME_UNIT**2 * sizes).any(1)
    counts: list[int] = np.bincount(np.append(0, parted.cumsum())).tolist()
    return counts


def _constant_layers(layers: list[Call], evidence: Evidence) -> Finding | None:
    """Find constant matrices in a row, whose units only biases or dropout can part."""
    start = evidence.start
    constant = [call for call in layers if _is_constant_layer(call, evidence)]
    if not constant or _are_spreads({*constant}, layers, start):
        return None
    depths = {start.depths[call] for call in constant}
    chained = [call for call in constant if start.depths[call] - 1 in depths]
    if not chained:
        return None
    in_a_row = 1 + len({start.depths[call] for call in chained})
    first = _matrix(chained[0], evidence)
    message = (
        f"{len(constant)} layers have constant weights, first {first}. "
        "Their units share all incoming and outgoing weights, and can part only slowly."
    )
    fix = _redraw(constant, evidence)
    severity = severity_of(in_a_row > 2 and 2 * len(constant) >= len(layers))
    module = chained[0].module
    return Finding(
        "symmetric", severity, module, message, len(constant), 0, fix, "constant-init"
    )


def _one_sided_layers(trained: list[Call], evidence: Evidence) -> Finding | None:
    """Find a stack whose weights are mostly their mean, as those of torch.rand are."""
    start = evidence.start
    if len(trained) < thresholds.ONE_SIDED:
        return None
    # LayerNorm subtracts what the units share, and leaves their differences.
    if any(call.operation == "layer_norm" for call in start.calls):
        return None
    layers = [call for call in trained if _has_many_units(call)]
    alike: list[Call] = []
    for seen, call in enumerate(layers, 1):
        names = evidence.matrices(call)
        if not call.scattered and all(is_one_sided(name, evidence) for name in names):
            alike.append(call)
        if 4 * (seen - len(alike)) > len(layers):
            return None
    if len({start.depths[call] for call in alike}) < thresholds.ONE_SIDED:
        return None
    message = (
        f"In {len(alike)} layers the weights' mean outweighs their spread, so the "
        "units of each compute nearly the same sum. No rescaling parts them."
    )
    fix, module = _redraw(alike, evidence), alike[0].module
    return Finding(
        "symmetric", "error", module, message, len(alike), 0, fix, "constant-init"
    )


def _has_many_units(call: Call) -> bool:
    return math.prod(call.shape[call.unit_axis :][:1]) > thresholds.FEW_UNITS


def is_one_sided(name: str, evidence: Evidence) -> bool:
    """Say whether the mean of a parameter's entries outweighs their spread."""
    weight, size = evidence.parameters[name], evidence.norms[name]
    if not size or not measurable(weight):
        return False
    return (real(weight).sum().item() / size) ** 2 > weight.numel() / 2


def _are_spreads(constant: set[Call], layers: list[Call], run: Pass) -> bool:
    """Say whether each is small beside a random layer, as a spread is beside a mean."""
    return constant == {
        small
        for pair in pairwise(layers)
        for small, other in (pair, pair[::-1])
        if other not in constant
        and (small.shape, run.depths[small]) == (other.shape, run.depths[other])
        and small.size.rms < other.size.rms / 2
    }


def _is_constant_layer(call: Call, evidence: Evidence) -> bool:
    if call.both_signs:  # The constant is only the spread of some noise.
        return False
    # With one input each, as in a depthwise filter, the units read different things.
    names = evidence.matrices(call)
    if call.units is None:
        names = [name for name in names if evidence.parameters[name].shape[1] > 1]
    # All of them, since a random mean beside a constant spread parts the units.
    return bool(names) and all(is_constant(name, evidence) for name in names)


def is_constant(name: str, evidence: Evidence) -> bool:
    """Say whether a parameter holds one value throughout, other than zero."""
    weight, size = evidence.parameters[name], evidence.norms[name]
    if not size or not measurable(weight):
        return False
    first = weight.data[(0,) * weight.dim()].item()
    plausible = math.isclose(abs(first) * weight.numel() ** 0.5, size, rel_tol=0.01)
    return plausible and bool((weight == first).all())


def copied_layers(evidence: Evidence) -> Finding | None:
    """Find separate trainable matrices that hold the same random draw."""
    alike = defaultdict(list)
    for name, weight in evidence.parameters.items():
        if weight.requires_grad and weight.dim() > 1 and evidence.norms[name]:
            alike[weight.shape, evidence.norms[name]].append(name)
    copies = []
    for names in alike.values():
        draws = defaultdict(list)
        for name in names if len(names) > 1 else ():
            draws[_random_sample(evidence.parameters[name])].append(name)
        draws.pop((), None)
        copies += [
            (name, original)
            for original, *others in draws.values()
            for name in others
            if _is_copy(evidence.parameters[name], evidence.parameters[original])
        ]
    if not copies:
        return None
    name, original = copies[0]
    message = (
        f"{name} starts as a copy of {original} ({count(len(copies), 'weight')} copied"
        " in all). Copies part as they train, but at first they add up in step."
    )
    fix = "construct each layer anew, or draw its weights again after copying."
    return Finding(
        "copied-layers",
        "warning",
        owner(name),
        message,
        len(copies),
        0,
        fix,
        "transformers",
    )


def _random_sample(weight: Tensor) -> tuple[float, ...]:
    """Return the first entries, or none of a constant, an identity or a fixed table."""
    if not measurable(weight):
        return ()
    rows = real(weight)
    rows = rows if rows[0].any() else rows[1:]  # A padding row.
    sample = rows.flatten()[:32].tolist()
    random = len(set(sample)) > 3 and min(sample) < 0 < max(sample)
    return tuple(sample) if random else ()


def _is_copy(one: Tensor, other: Tensor) -> bool:
    tied = one.data_ptr() == other.data_ptr()
    return not tied and torch.equal(one, other.to(one.device))
