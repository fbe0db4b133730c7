"""What ``diagnose`` returns, and how it is shown."""

import html
import math
import textwrap
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Severity = Literal["error", "warning"]
Kind = Literal[
    "non-finite",
    "symmetric",
    "no-gradient",
    "vanishing",
    "exploding",
    "saturation",
    "copied-layers",
    "output-scale",
    "input-scale",
    "no-evidence",
]
WIDTH = 76
ROWS_SHOWN = 8
HEADER = ("module", "operation", "rms", "variation", "gradient")


@dataclass(frozen=True)
class Finding:
    """One cause of trouble, however many layers it affects.

    Attributes:
        kind: One of ``non-finite``, ``symmetric``, ``no-gradient``, ``vanishing``,
            ``exploding``, ``saturation``, ``copied-layers``, ``output-scale``,
            ``input-scale`` and ``no-evidence``.
        severity: ``error`` if this start will not train, or only far more slowly,
            under SGD with momentum. Otherwise ``warning``.
        module: The first place where it shows, as ``named_modules`` names it. The
            model itself is the empty string.
        message: What was seen, in words.
        measured: The number that the message quotes.
        expected: That number for a good start, to within an order of magnitude.
        fix: One thing to change.
        chapter: The chapter of the book that explains it.
    """

    kind: Kind
    severity: Severity
    module: str
    message: str
    measured: float
    expected: float
    fix: str
    chapter: str

    def __str__(self) -> str:
        where = f"module {self.module}" if self.module else "the top-level module"
        title = f"{self.severity}: {self.kind}, in {where}"
        parts = [self.message, f"Fix: {self.fix} (Chapter: {self.chapter}.)"]
        wrapper = textwrap.TextWrapper(WIDTH, "  ", "  ", break_on_hyphens=False)
        return "\n".join([title, *map(wrapper.fill, parts)])


@dataclass(frozen=True)
class Layer:
    """One call of a module, of an activation, or of a function that uses a weight.

    Attributes:
        name: The innermost module that was running. A module called twice has two
            entries.
        operation: The torch function, or the class of the module that returned.
        rms: The root mean square of the result.
        variation: The same after removing the mean over examples: the part of the
            signal that depends on the input. None for a single example.
        gradient: The root mean square of the gradient at the result, or None if the
            backward pass did not come this way.
    """

    name: str
    operation: str
    rms: float
    variation: float | None
    gradient: float | None


@dataclass(frozen=True, repr=False)
class Report:
    """The verdict on one start. Print it, or leave it as the last line of a cell.

    Attributes:
        findings: What is wrong, errors first.
        layers: The measurements of each call, in execution order.
        unseen: What this batch and this method could not show.
    """

    findings: tuple[Finding, ...]
    layers: tuple[Layer, ...]
    unseen: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)

    def __bool__(self) -> bool:
        # Otherwise `assert diagnose(model, x)` could never fail.
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """Return the report as strict JSON data; NaN and infinity become strings."""
        return {
            "ok": self.ok,
            "findings": [asdict(f, dict_factory=_strict) for f in self.findings],
            "layers": [asdict(layer, dict_factory=_strict) for layer in self.layers],
            "unseen": list(self.unseen),
        }

    def plot(self) -> "Figure":
        """Draw the signal and the gradient against execution order, on log axes."""
        from initlab.diagnosis.figure import draw  # Loads matplotlib.

        return draw(self)

    def __repr__(self) -> str:
        rows = [
            f"{_tail(name, 27):27} {operation[:15]:15}"
            + "".join(f"{number:>11}" for number in numbers)
            for name, operation, *numbers in [HEADER, *self._rows()]
        ]
        notes = [textwrap.fill(f"Not seen: {note}", WIDTH) for note in self.unseen]
        blocks = [self._verdict(), *map(str, self.findings), "\n".join(rows), *notes]
        return "\n\n".join(blocks)

    def _repr_html_(self) -> str:
        def tag(name: str, text: str) -> str:
            return f"<{name}>{html.escape(text)}</{name}>"

        findings = [
            f"<li>{tag('strong', f'{f.severity}: {f.kind}')} at "
            f"{tag('code', place(f.module))}. {tag('span', f.message)} "
            f"{tag('em', f'Fix: {f.fix}')} (Chapter: {f.chapter}.)</li>"
            for f in self.findings
        ]
        rows = [
            f"<tr>{''.join(tag('td' if index else 'th', cell) for cell in row)}</tr>"
            for index, row in enumerate([HEADER, *self._rows()])
        ]
        notes = [tag("p", f"Not seen: {note}") for note in self.unseen]
        return (
            # The classes stop MathJax from typesetting a name with a dollar sign.
            '<div class="tex2jax_ignore mathjax_ignore" style="overflow-x: auto">'
            f"<p>{tag('strong', self._verdict())}</p><ul>{''.join(findings)}</ul>"
            f'<table class="dataframe">{"".join(rows)}</table>{"".join(notes)}</div>'
        )

    def _verdict(self) -> str:
        errors = sum(finding.severity == "error" for finding in self.findings)
        counts = count(errors, "error"), count(len(self.findings) - errors, "warning")
        measured = count(len(self.layers), "call")
        sample = f", {ROWS_SHOWN} shown" if len(self.layers) > ROWS_SHOWN else ""
        verdict = "OK" if self.ok else "NOT OK"
        return f"{verdict}: {', '.join(counts)} ({measured} measured{sample})"

    def _rows(self) -> list[tuple[str, ...]]:
        last = len(self.layers) - 1
        evenly = {round(i * last / (ROWS_SHOWN - 1)) for i in range(ROWS_SHOWN)}
        return [
            (place(layer.name), layer.operation)
            + tuple(map(_number, (layer.rms, layer.variation, layer.gradient)))
            for index, layer in enumerate(self.layers)
            if index in evenly
        ]


def severity_of(fatal: bool) -> Severity:
    """Call a finding an error if it stops training, and a warning otherwise."""
    return "error" if fatal else "warning"


def place(module: str) -> str:
    """Name a module for a reader; the root has no name of its own."""
    return module or "(model)"


def owner(parameter: str) -> str:
    """Return the name of the module that holds a parameter."""
    return parameter.rpartition(".")[0]


def count(number: int, noun: str) -> str:
    """Write a number with its noun, in the singular or the plural."""
    return f"{number} {noun}{'s' * (number != 1)}"


def some(names: Iterable[str]) -> str:
    """List the first few of some names, and count the rest."""
    distinct = [*dict.fromkeys(names)]
    rest = f" and {len(distinct) - 3} more like them" if len(distinct) > 3 else ""
    return ", ".join(distinct[:3]) + rest


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2g}"


def _tail(text: str, width: int) -> str:
    return text if len(text) <= width else "..." + text[3 - width :]


def _strict(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {
        key: str(value) if type(value) is float and not math.isfinite(value) else value
        for key, value in items
    }
