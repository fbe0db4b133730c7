"""Train each start, label it by the outcome, and print every tool's verdict on it."""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import get_args

import torch

from benchmarks.zoo import cases, held_out, spoiled, sweeps, wide
from benchmarks.zoo.checkers import CHECKERS, verdict
from benchmarks.zoo.labels import Case, Label, outcome

GROUPS = {
    "main": cases.CASES,
    "sweeps": sweeps.CASES,
    "held-out": held_out.CASES,
    "wide": wide.CASES,
    "spoiled": spoiled.CASES,
}


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def ask(tool: str, case: Case, seed: int) -> str:
    model = case.build(seed)  # A fresh one, because some tools alter it.
    x, y = case.task.draw()
    return verdict(CHECKERS[tool], model, x, partial(case.task.loss_against, y))


def summarize(verdicts: Sequence[str]) -> str:
    counts = Counter(verdicts)
    if len(counts) == 1:
        return verdicts[0]
    return ", ".join(f"{word} {number}" for word, number in counts.items())


def run(group: list[Case], seeds: range, tools: list[str]) -> None:
    """Print a row for each start, then the totals over starts and seeds."""
    trained = {}
    for index, case in enumerate(group, 1):
        print(f"Training {index} of {len(group)}: {case.name}", file=sys.stderr)
        trained[case] = [outcome(case, seed) for seed in seeds]
    # One tool at a time, in the order of CHECKERS.
    said = {(t, c): [ask(t, c, seed) for seed in seeds] for t in tools for c in group}

    print_header("Start", "Label", "Steps", *tools)
    for case in group:
        labels = summarize([label for label, _ in trained[case]])
        steps = ", ".join(str(number or "-") for _, number in trained[case])
        print_row(case.name, labels, steps, *(summarize(said[t, case]) for t in tools))

    totals = Counter[tuple[str, str, str]](
        (tool, label, word)
        for (tool, case), words in said.items()
        for (label, _), word in zip(trained[case], words, strict=True)
    )
    kinds = ["error", "warning", "quiet", "crash"]
    print_header("Runs", "Tool", *kinds)
    for label in get_args(Label):
        for tool in tools:
            print_row(label, tool, *(totals[tool, label, kind] for kind in kinds))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.zoo", description=__doc__)
    parser.add_argument("--group", choices=GROUPS, default="main")
    parser.add_argument("--seeds", type=int, choices=range(1, 11), default=3)
    parser.add_argument("--alone", action="store_true", help="skip the other tools")
    options = parser.parse_args()
    torch.set_num_threads(1)  # The models are too small to share out.
    tools = [t for t in CHECKERS if t.startswith("diagnose") or not options.alone]
    if not options.alone and not all(
        map(find_spec, ["torchlens", "torchdiag", "pandas"])
    ):
        parser.error("install benchmarks/requirements.txt, or pass --alone")
    run(GROUPS[options.group], range(options.seeds), tools)


if __name__ == "__main__":
    main()
