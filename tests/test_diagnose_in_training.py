"""diagnose among the other parts of a training loop: graphs, critics and scalers."""

import copy
import math

import pytest
import torch
from nets import Net, summary
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize

from initlab import calibrate_, diagnose
from initlab.models import mlp


def assert_same_gradients(model, twin):
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=0)


def stateful():
    def run(m, x):
        m.state = torch.tanh(m.read(x) + m.recur(m.state))
        return m.head(m.state)

    layers = {"read": (64, 8), "recur": (8, 8), "head": (8, 2)}
    parts = {name: nn.Linear(*shape) for name, shape in layers.items()}
    return Net(run, state=torch.zeros(32, 8), **parts)


def test_a_state_that_keeps_its_graph_may_enter_a_second_pass(x):
    model = stateful()
    report = diagnose(model, x)
    assert report.findings == () and "trial move" in report.unseen[-1]
    assert model.state.is_leaf and not model.state.any()


def test_a_graph_that_the_model_holds_can_still_run_backward(x):
    model = stateful()
    twin = copy.deepcopy(model)
    pending = model(x).sum()
    diagnose(model, x)
    pending.backward()
    twin(x).sum().backward()
    assert_same_gradients(model, twin)


def test_a_graph_that_the_loss_holds_can_still_run_backward(x):
    model = mlp([64, 32, 1])
    twin = copy.deepcopy(model)
    pending = F.softplus(model(-x)).mean()
    assert diagnose(model, x, loss=lambda out: F.softplus(-out).mean() + pending).ok
    pending.backward()
    F.softplus(twin(-x)).mean().backward()
    assert_same_gradients(model, twin)


@pytest.mark.parametrize("tool", [diagnose, calibrate_])
@pytest.mark.parametrize("earlier_calls", [0, 1])
def test_a_buffer_that_is_updated_in_place_with_a_graph(x, tool, earlier_calls):
    def run(m, x):
        scores = m.body(x)
        m.centre.mul_(0.9).add_(scores.mean(0))
        return scores

    model = Net(run, body=mlp([64, 8, 4]), centre=nn.Buffer(torch.zeros(4)))
    for _ in range(earlier_calls):
        model(x)
    before, generator = model.centre.detach().clone(), torch.get_rng_state()
    tool(model, x)
    assert model.centre.equal(before) and torch.get_rng_state().equal(generator)
    assert model.centre.requires_grad == bool(earlier_calls)
    if earlier_calls and tool is diagnose:
        (slope,) = torch.autograd.grad(model.centre.sum(), model.body[2].bias)
        assert slope.tolist() == pytest.approx([1] * 4)


def recentre(m, x):
    m.centre = 0.9 * m.centre + 0.1 * x.detach().mean(0)
    return x - m.centre


def critic():
    layers = mlp([64, 32, 1], lambda: nn.BatchNorm1d(32))
    parametrizations.spectral_norm(layers[0])
    return layers


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "make",
    [
        critic,
        lambda: torch.jit.script(mlp([64, 32, 1], lambda: nn.BatchNorm1d(32))),
        lambda: torch.compile(critic(), backend="eager"),
        lambda: Net(recentre, centre=nn.Buffer(torch.zeros(64))),
    ],
)
def test_a_module_that_the_loss_calls_keeps_its_buffers(x, make):
    judge, model = make(), mlp([64] * 3, nn.Tanh)
    before = copy.deepcopy(judge.state_dict())
    nn.init.zeros_(model[0].weight), nn.init.zeros_(model[0].bias)  # Two passes.
    diagnose(model, x, loss=lambda out: F.softplus(judge(out + x)).mean())
    torch.testing.assert_close(judge.state_dict(), before, rtol=0, atol=0)
    assert not nn.modules.module._global_forward_pre_hooks


def test_what_a_loss_does_to_a_module_for_one_call_does_not_last(x):
    judge = critic()
    stored = [*judge.parameters(), *judge.buffers()]

    def loss(out):
        lent = {name: t.clone() for name, t in judge.state_dict().items()}
        scores = torch.func.functional_call(judge.eval(), lent, out)
        judge.train()
        return F.softplus(scores).mean()

    diagnose(mlp([64] * 3), x, loss=loss)
    assert judge.training
    assert [*map(id, stored)] == [*map(id, [*judge.parameters(), *judge.buffers()])]


def test_a_loss_may_take_the_gradient_at_the_input(x):
    def loss(heights):
        (slopes,) = torch.autograd.grad(heights.sum(), x, create_graph=True)
        return (slopes.norm(dim=1) - 1).square().mean() + heights.square().mean()

    before, x.requires_grad = x.clone(), True
    assert diagnose(mlp([64, 32, 1], nn.Tanh), x, loss=loss).findings == ()
    assert x.equal(before) and x.grad is None


def test_a_model_may_read_the_gradient_at_its_input_under_a_loss(x):
    def run(m, x):
        m.energy(x).sum().backward()
        return m.head(x - x.grad)

    model = Net(run, energy=nn.Linear(64, 1), head=mlp([64, 32, 4]))
    report = diagnose(model, x.requires_grad_(), loss=lambda out: out.square().mean())
    assert report.layers[-1].gradient and x.grad is None


def test_a_loss_with_no_slope_is_no_evidence(x):
    model = mlp([64, 32, 4])
    targets = model(x).detach()
    report = diagnose(model, x, loss=lambda out: F.mse_loss(out, targets))
    assert summary(report) == [("error", "no-evidence")]
    assert "met already" in report.findings[0].fix


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_mode_does_not_cut_the_search_short(x):
    model = mlp([64, 32, 4])
    model[0].weight.data[0, 0] = math.nan
    with torch.autograd.detect_anomaly():
        assert summary(diagnose(model, x)) == [("error", "non-finite")]
        assert torch.is_anomaly_enabled()


@pytest.mark.parametrize("tool", [diagnose, calibrate_])
def test_cached_parametrizations_are_refused(x, tool):
    with parametrize.cached(), pytest.raises(ValueError, match="outside parametrize"):
        tool(critic(), x)


@pytest.mark.parametrize(
    ("scale", "target", "factor", "words"),
    [
        (1, math.nan, 1, "targets are finite"),
        (1e5, 0, 1, "standardize"),
        (1, 10, 2**16, "GradScaler"),
    ],
)
def test_an_overflow_names_its_cause(x, scale, target, factor, words):
    def loss(out):
        return factor * F.mse_loss(out, torch.full((32, 4), float(target)))

    with torch.autocast("cpu", torch.float16):
        (finding,) = diagnose(mlp([64, 32, 4]), scale * x, loss=loss).findings
    assert finding.kind == "non-finite" and words in finding.fix


def test_of_several_nans_the_first_to_run_is_named(x):
    layers = {"head": nn.Linear(8, 4), "body": nn.Linear(64, 8)}
    model = Net(lambda m, x: m.head(m.body(x)), **layers)
    for parameter in model.parameters():
        parameter.data.fill_(math.nan)
    assert [finding.module for finding in diagnose(model, x).findings] == ["body"]


def test_a_nan_placeholder_is_no_fault(x):
    model = mlp([64, 32, 4])
    model.best_loss = nn.Buffer(torch.tensor(math.nan))
    assert diagnose(model, x).findings == ()


class Graph:
    """A batch that can be called, as that of PyTorch Geometric can."""

    def __init__(self, nodes):
        self.nodes = nodes

    def __call__(self):
        return vars(self).items()


def on_a_graph():
    def run(m, graph):
        graph.nodes = m.body(graph.nodes)
        return graph.nodes

    return Net(run, body=mlp([64, 32, 4]))


@pytest.mark.parametrize("tool", [diagnose, calibrate_])
def test_a_batch_that_can_be_called_is_restored(x, tool):
    tool(on_a_graph(), graph := Graph(x))
    assert graph.nodes is x


def test_faults_of_the_data_are_seen_inside_any_object(x):
    model = on_a_graph()
    alike = diagnose(model, Graph(x[:1].repeat(8, 1)))
    assert summary(alike) == [("error", "no-evidence")]
    (finding,) = diagnose(model, Graph(x.log())).findings
    assert finding.kind == "non-finite" and "of the data" in finding.fix
    with pytest.raises(ValueError, match="output is empty"):
        diagnose(model, Graph(x[:0]))


def test_a_table_with_no_columns_is_no_empty_batch(x):
    model = Net(lambda m, *parts: m.body(torch.cat(parts, 1)), body=mlp([64, 32, 4]))
    assert diagnose(model, x[:, :0], x).findings == ()
