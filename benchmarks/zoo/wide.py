"""Some of the sweeps again, at eight or more times their width."""

from functools import partial

from torch import nn

from benchmarks.zoo import architectures as a
from benchmarks.zoo import tasks as t
from benchmarks.zoo.labels import Case
from benchmarks.zoo.sweeps import deepened, orthogonal, spoiled, xavier
from initlab.models import mlp

relu = partial(a.plain, width=512)
tanh = partial(relu, init=orthogonal, activation=nn.Tanh)
sigmoid = partial(relu, init=xavier, activation=nn.Sigmoid)
CASES = [
    *deepened("default", partial(relu, init=None), relu, 5, 6, 7, 8, 10),
    *deepened("Xavier", partial(relu, init=xavier), relu, 6, 10, 14),
    *deepened("std 0.02", partial(relu, init=a.normal(0.02)), relu, 3, 6, 9),
    *deepened("sigmoid", sigmoid, None, 3, 4, 5),
    *deepened("default tanh", partial(tanh, init=None), tanh, 6, 10),
    *deepened("std 1 tanh", partial(tanh, init=a.normal(1)), tanh, 2, 3, 4),
    *spoiled(Case("ReLU 3", partial(relu, 3))),
    *spoiled(Case("regression", partial(mlp, [4, 512, 512, 1], init=a.he), t.PRODUCT)),
    *spoiled(Case("pre-norm", partial(a.Transformer, 2, width=256), t.TOKENS)),
]
