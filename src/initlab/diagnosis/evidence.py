"""The measurements that the checks read."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from initlab.diagnosis.graph import last_layers
from initlab.diagnosis.outputs import Growth
from initlab.tracing import Call, Size
from initlab.tracing.calls import GAINS


@dataclass(frozen=True)
class Pass:
    """One forward and backward pass, reduced to numbers.

    Attributes:
        calls: Every recorded call, in execution order.
        depths: For each call of a weight matrix that the gradient can reach, how
            many others lie on its shortest path to the output.
        heights: For each call, the most such calls on a path that ends with it.
        unreached: The calls from which the graph leads to no output.
        detached: Those of them that were detached, or made without a graph.
        opened: The calls whose zero weight was given a tiny size for the backward
            pass, with that size.
        hidden: The calls whose whole gradient came through those.
        outputs: The model's outputs, or the predictions behind its loss, as calls.
        faint: The place among them of one whose last layers get little variation.
        scores: The outputs that the loss reads, or else the last product's result.
        masks: Whether their hugely negative entries come from a mask.
        growth: How the loss grows with the output, if the loss is known.
        residuals: That loss's gradient at the first output that it uses.
        errors: The size of an output's errors, if they are squared and large.
        finite: Whether the output and the loss are finite, masks apart.
        gradients: Each trainable parameter's gradient norm, or None if it has none.
        unmeasured: The modules whose results could not be read.
        noisy: Whether any dropout or sampled noise was left out.
        time_first: The first two lengths of each sequence that has time first.
    """

    calls: list[Call]
    depths: dict[Call, int]
    heights: dict[Call, int]
    unreached: set[Call]
    detached: set[Call]
    opened: dict[Call, float]
    hidden: set[Call]
    outputs: list[Call]
    faint: int | None
    scores: list[Tensor]
    masks: bool
    growth: Growth | None
    residuals: Tensor | None
    errors: Size | None
    finite: bool
    gradients: dict[str, float | None]
    unmeasured: set[str]
    noisy: bool
    time_first: set[torch.Size]

    @cached_property
    def products(self) -> list[Call]:
        """The calls that use a weight matrix."""
        return [call for call in self.calls if call.fan_in]

    @cached_property
    def normalizations(self) -> list[Call]:
        """The normalizations that have a gain."""
        return [c for c in self.calls if c.operation.endswith("norm") and c.weights]

    @cached_property
    def heads(self) -> list[Call]:
        """The products that reach the output through no other."""
        return last_layers(self.depths)

    @cached_property
    def blind(self) -> bool:
        """Whether those products get the same input for every example."""
        return all(head.source and head.source.variation == 0 for head in self.heads)


@dataclass(frozen=True)
class Evidence:
    """All that the checks know.

    Attributes:
        start: The pass through the model as it was given.
        woken: The last recorded pass, after the parameters with a gradient have
            moved. Its ``gradients`` cover every trial step.
        steps: How many trial steps that took.
        dead_units: For a weight in which most units are zero and never got a
            gradient, which units those are.
        parameters: The model's parameters by name.
        buffers: Its floating-point buffers.
        norms: The norm of each parameter.
        inputs: The tensors of the batch.
        varied: Whether the batch holds at least two different examples.
        faint_output: If one of several outputs hardly varies, a pass back from that
            one alone, with only the calls that lead to it.
    """

    start: Pass
    woken: Pass
    steps: int
    dead_units: dict[str, Tensor]
    parameters: dict[str, Tensor]
    buffers: dict[str, Tensor]
    norms: dict[str, float]
    inputs: list[Tensor]
    varied: bool
    faint_output: Pass | None

    def zero_gains(self, run: Pass) -> list[Call]:
        """List the calls that multiply a signal by a vector of zeros."""
        zeros = (c for c in run.calls if c.weights and not self.norms[c.weights[0]])
        return [c for c in zeros if c.operation in GAINS or c in run.normalizations]

    def matrices(self, call: Call) -> list[str]:
        """Name the parameters with two axes or more that a call used."""
        return [name for name in call.weights if self.parameters[name].dim() > 1]
