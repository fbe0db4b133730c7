"""Models that differentiate as they run, such as a physics-informed network."""

import pytest
import torch
from nets import Net
from torch import nn

from initlab import calibrate_, diagnose
from initlab.models import linears, mlp


def by_grad(m, x):
    x.requires_grad = True
    return torch.autograd.grad(m.net(x).sum(), x, create_graph=True)[0]


def by_backward(m, x):
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        m.net(x).sum().backward()
    return m.net(x - x.grad / 100)


def by_transform(m, x):
    return torch.func.grad(lambda x: m.net(x).sum())(x)


def reversing(m, x):
    y = m.net(x)
    y.register_hook(torch.neg)
    return y


def forwards(m, x):
    return torch.func.jvp(m.net, (x,), (torch.ones_like(x),))


def field(run):
    model = Net(run, net=mlp([64, 32, 32, 1], nn.Tanh))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    return model


def untouched(model, x):
    return x.grad is None and all((p.grad == 1).all() for p in model.parameters())


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # Raised inside jvp.
@pytest.mark.parametrize("flagged", [False, True])
@pytest.mark.parametrize(
    "run", [by_grad, by_backward, by_transform, reversing, forwards]
)
def test_calibrate_reaches_unit_variance(x, run, flagged):
    model = field(run)
    calibrate_(model, x.requires_grad_(flagged))
    assert untouched(model, x) and x.requires_grad == flagged
    variances = [model.net[: 2 * i + 1](x).var().item() for i in range(3)]
    assert variances == pytest.approx([1] * len(linears(model)), abs=2e-3)


@pytest.mark.parametrize("flagged", [False, True])
@pytest.mark.parametrize("run", [by_grad, by_backward, by_transform])
def test_diagnose_judges_them_and_leaves_the_gradients(x, run, flagged):
    model = field(run)
    assert diagnose(model, x.requires_grad_(flagged)).ok
    assert untouched(model, x) and x.requires_grad == flagged
