"""Ways to write ``linear(x, w, b)`` for a matrix of examples."""

import torch
from torch.nn.functional import conv1d, conv2d, linear

FORMS = {
    "x @ w + b": lambda x, w, b: x @ w.T + b,
    "bias first": lambda x, w, b: b.expand(len(x), -1) + linear(x, w),
    "in place": lambda x, w, b: torch.inner(x, w).add_(b),
    "turned back": lambda x, w, b: (w @ x.T).T + b,
    "in columns": lambda x, w, b: (w @ x.T + b[:, None]).T,
    "one by one": lambda x, w, b: (w @ x[..., None]).squeeze(-1) + b,
    "linalg": lambda x, w, b: torch.linalg.multi_dot([x, w.T]) + b,
    "broadcast": lambda x, w, b: (x[:, None] * w).sum(-1) + b,
    "broadcast, inputs first": lambda x, w, b: (w.T * x[..., None]).sum(dim=1) + b,
    "conv1d": lambda x, w, b: conv1d(x[..., None], w[..., None], b)[..., 0],
    "conv2d": lambda x, w, b: (
        conv2d(x[..., None, None], w[..., None, None]) + b.view(-1, 1, 1)
    ).flatten(1),
}
