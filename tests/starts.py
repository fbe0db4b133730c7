"""The zoo's starts by name, for tests that write one in another way."""

from benchmarks.zoo import cases, sweeps

CASES = {case.name: case for case in cases.CASES + sweeps.CASES}
# Starts whose verdicts rest on different measurements.
NAMES = [
    "He, 3 layers",
    "zero gamma and zero head",
    "zero gamma, then ReLU",
    "both layers of a branch zero",
    "default, 50 layers",
    "BatchNorm, 32 layers",
    "BatchNorm 5, inputs + 30",
    "RNN, recurrence of std 1",
    "LSTM, recall step 1",
    "LSTM, 6 layers",
    "tanh output, large",
    "targets + 1000",
    "two outputs, default",
    "2 LayerNorm gains, zero",
]
