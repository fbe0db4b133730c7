"""Every number at which a measurement becomes a finding.

The error limits lie where training stopped or slowed severalfold:
see docs/diagnose.md, and ``python -m benchmarks.zoo`` to measure them again.
"""

from typing import NamedTuple


class Limits(NamedTuple):
    """The values beyond which a measurement is a warning, and an error."""

    warning: float
    error: float


# How far the best-placed layer can move examples apart, as a share of the largest
# change that a step can make. Learning slows with about its square.
LEVERAGE = Limits(0.1, 0.02)
# The error limit for one of several outputs, if no loss shows that it is trained.
LEVERAGE_OF_SPARE = 1e-3
# Small weights grow in training and small data do not, so there less is too little.
LEVERAGE_OF_DATA = 0.2
# The same under a large offset, which keeps the steps too short to remove it.
LEVERAGE_UNDER_OFFSET = 0.06
# How much a typical feature varies, as a share of the whole input's size.
TYPICAL_FEATURE = Limits(0.25, 0.125)
# How many times a relative disturbance grows on its way to the output.
AMPLIFICATION = Limits(30.0, 100.0)
# The same for a zero bias on rows of padding. Its first step ends their steepness.
FLOOD = Limits(300.0, 3000.0)
# How far an example's largest output lies from the batch's mean.
OUTPUT_PEAK = Limits(12.0, 50.0)
# How far the targets lie from the outputs, in multiples of their own spread.
TARGET_OFFSET = Limits(20.0, 50.0)
# The same distance as it is. Tiny learning rates can make up for the lesser one.
TARGET_DISTANCE = Limits(100.0, 10_000.0)
# The root mean square of the signal that the last layer multiplies.
SIGNAL = Limits(100.0, 1000.0)
# The same for the result of a constant matrix that has no way round it.
SUMMED_SIGNAL = Limits(2.5, 5.0)
# The share of outputs at which a bounded function is flat. An error needs two calls.
SATURATION = Limits(0.5, 0.9)
# The same for softmax, which chooses what gets a gradient at all.
SOFTMAX_SATURATION = Limits(0.5, 0.6)

# A size within this factor of one is ordinary. Under a squared error, outputs that
# vary by more are an error.
ORDINARY = 10.0
# One step that multiplies the signal by more than this is to blame for its size.
JUMP = 4.0
# Outputs whose size explains less of the loss than this do no harm by that size.
MINOR_SHARE = 0.25
# Outputs with this stake in the loss are near their targets. Wrong ones have about two
# under a squared error, and five under a loss on their covariance.
CLOSE_FIT = 10.0
# A gradient this far below another in the same model teaches nothing beside it.
NEGLIGIBLE = 1e-6
# A time step with this share of the largest gradient is not learned from. Short
# sequences have such steps too, so without the loss only a lost one gets a warning.
FAINT_STEP, LOST_STEP = 0.02, 1e-3
# The loss depends on a step if their likeness is this many deviations above chance.
DEPENDENT = 15.0
# Units whose values and gradients agree this closely count as one.
SAME_UNIT = 1e-4
# A layer with no more distinct units than this has lost its width.
FEW_UNITS = 4
# With this many layers in a row whose weights are mostly their mean, training fails.
ONE_SIDED = 4
# A ReLU can hide about half of a layer's units from a batch. Queries and keys are 2/3.
DEAD_UNITS = 0.65
# Beyond this many layers in a row, starts that measured well have failed to train.
DEEP = 24
