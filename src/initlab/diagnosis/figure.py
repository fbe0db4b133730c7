"""The picture of a report."""

import math

import matplotlib.pyplot as plt
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from initlab.diagnosis.report import Report
from initlab.plots import LOOKS

SERIES = {"rms": "rms", "variation": "variation across examples", "gradient": "rms"}


def draw(report: Report) -> Figure:
    """Plot the forward pass on the left and the backward pass on the right."""
    figure, (forward, backward) = plt.subplots(
        1, 2, figsize=(6.4, 3), sharex=True, layout="constrained"
    )
    panels = [forward, forward, backward]
    for ax, field, (color, marker, dashes) in zip(panels, SERIES, LOOKS, strict=False):
        values = [_drawable(getattr(layer, field)) for layer in report.layers]
        label = SERIES[field] if ax is forward else "gradient"
        ax.plot(values, color=color, marker=marker, ms=2.5, ls=dashes, label=label)
    names = [layer.name for layer in report.layers]
    errors = [f for f in report.findings if f.severity == "error" and f.module in names]
    for ax, quantity in [(forward, "signal"), (backward, "gradient (rms)")]:
        if all(math.isnan(y) for line in ax.lines for y in line.get_ydata()):
            ax.set_ylim(0.1, 10)
            ax.text(
                0.5,
                0.5,
                "zero, absent or not finite",
                ha="center",
                transform=ax.transAxes,
            )
        ax.set(xlabel="call, in execution order", ylabel=quantity, yscale="log")
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        low, high = ax.get_ylim()
        if high < 100 * low:  # Or a level line would be magnified into a slope.
            middle = math.sqrt(low * high)
            ax.set_ylim(middle / 10, middle * 10)
        for finding in errors:
            kind = finding.kind if ax is backward else None
            ax.axvline(names.index(finding.module), color="0.4", ls=":", label=kind)
    figure.legend(loc="outside upper center", ncols=4, frameon=False, columnspacing=1)
    return figure


def _drawable(value: float | None) -> float:
    return value if value and math.isfinite(value) else math.nan
