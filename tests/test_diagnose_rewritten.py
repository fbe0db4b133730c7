"""Writing the same model or loss in another way does not change the findings."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from nets import Net, summary
from starts import CASES, NAMES
from torch import nn
from torch.nn.functional import cross_entropy, l1_loss, mse_loss, triplet_margin_loss
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from benchmarks.zoo.architectures import constant, he, normal, plain, refill
from initlab import diagnose


def decay(model):
    return 1e-3 * sum(p.square().sum() for p in model.parameters())


def decay_in_place(model, value):
    total = torch.tensor(0.0)
    for parameter in model.parameters():
        total += parameter.norm()
    value += 1e-3 * total
    return value


def beside_a_frozen_copy(model, loss):
    teacher = copy.deepcopy(model).requires_grad_(False)
    pair = Net(
        lambda m, x: (m.student(x), m.teacher(x)), student=model, teacher=teacher
    )
    return pair, lambda outputs: loss(outputs[0])


def inside(model, run):
    return Net(lambda m, x: run(m.body, x), body=model)


REWRITINGS = {
    "decay in the loss": lambda m, loss: (m, lambda y: loss(y) + decay(m)),
    "decay first": lambda m, loss: (m, lambda y: decay(m) + loss(y)),
    "decay in place": lambda m, loss: (m, lambda y: decay_in_place(m, loss(y))),
    "decay returned": lambda m, loss: (
        inside(m, lambda m, x: (m(x), decay(m))),
        lambda pair: loss(pair[0]) + pair[1],
    ),
    "loss returned": lambda m, loss: (inside(m, lambda m, x: loss(m(x))), None),
    "loss and decay returned": lambda m, loss: (
        inside(m, lambda m, x: {"loss": loss(m(x)) + decay(m)}),
        lambda output: output["loss"],
    ),
    "loss and output returned": lambda m, loss: (
        inside(m, lambda m, x: (loss(y := m(x)), y)),
        lambda pair: pair[0],
    ),
    "checkpointed": lambda m, loss: (
        inside(m, partial(checkpoint, use_reentrant=False)),
        loss,
    ),
    "beside a frozen copy": beside_a_frozen_copy,
}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("rewriting", REWRITINGS)
def test_the_findings_are_those_of_the_plain_model(name, rewriting):
    model = CASES[name].build(0)
    x, y = CASES[name].task.draw()
    loss = partial(CASES[name].task.loss_against, y)
    expected = summary(diagnose(model, x, loss=loss))
    model, loss = REWRITINGS[rewriting](model, loss)
    assert summary(diagnose(model, x, loss=loss)) == expected


def test_a_loss_for_each_example_does_not_hide_large_scores(x):
    model, labels = plain(3), torch.randint(10, (32,))
    nn.init.normal_(model[-1].weight, std=30)
    losses = inside(model, lambda m, x: cross_entropy(m(x), labels, reduction="none"))
    assert summary(diagnose(losses, x, loss=torch.mean)) == [("error", "output-scale")]


def test_a_side_loss_is_not_taken_for_the_output(x):
    def run(m, x):
        code = m.encode(x)
        return (
            mse_loss(code, code.detach() + 1000) / 1e6 + m.decode(code).square().mean()
        )

    model = Net(run, encode=nn.Linear(64, 8), decode=nn.Linear(8, 64))
    assert diagnose(model, x).ok
    refill(model.decode, {"weight": normal(100)})
    assert summary(diagnose(model, x)) == [("error", "output-scale")]


def test_decay_does_not_hide_a_body_that_is_cut_off(x):
    model = Net(
        lambda m, x: m.head(m.body(x).detach()), body=plain(4), head=nn.Linear(10, 2)
    )
    report = diagnose(model, x, loss=lambda y: y.square().mean() + decay(model))
    assert summary(report) == [("error", "no-gradient")]


def test_a_penalty_whose_gradient_is_nan_is_still_an_error(x):
    model = refill(plain(3), {"4.weight": constant(0)})

    def loss(y):
        return mse_loss(y, x[:, :10]) + model[4].weight.square().sum(1).sqrt().sum()

    assert summary(diagnose(model, x, loss=loss)) == [("error", "non-finite")]


SAVING_PRODUCTS = partial(
    create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
)


@pytest.mark.parametrize("options", [{}, {"context_fn": SAVING_PRODUCTS}])
def test_a_checkpoint_gives_the_same_report_through_dropout_and_zeros(x, options):
    last = nn.Dropout(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4)
    model = refill(nn.Sequential(*plain(3)[:-1], *last), {"5.weight": constant(0)})
    saving = inside(model, partial(checkpoint, use_reentrant=False, **options))
    expected = diagnose(inside(model, lambda m, x: m(x)), x)
    assert diagnose(saving, x).to_dict() == expected.to_dict()


@pytest.mark.parametrize("examples", [32, 64])  # The second makes every signal square.
@pytest.mark.parametrize("init", [he, None])
def test_examples_may_be_the_columns_of_a_product(examples, init):
    torch.manual_seed(0)
    model, x = plain(14, init), torch.randn(examples, 64)

    def by_column(layers, x):
        x = x.T
        for layer in layers:
            linear = isinstance(layer, nn.Linear)
            x = layer.weight @ x + layer.bias[:, None] if linear else layer(x)
        return x.T

    expected, report = diagnose(model, x), diagnose(inside(model, by_column), x)
    assert summary(report) == summary(expected) == [("error", "vanishing")] * (not init)
    variations = [row.variation for row in report.layers[: len(model)]]
    assert variations == pytest.approx([row.variation for row in expected.layers], 0.01)


def test_rows_that_a_learned_adjacency_mixes_stay_the_examples(x):
    edges = nn.Parameter(torch.eye(32) + torch.rand(32, 32) / 32)
    model = Net(lambda m, x: m.edges @ m.body(x), edges=edges, body=plain(12, None))
    assert summary(diagnose(model, x)) == [("error", "vanishing")]


@pytest.mark.parametrize("pixels", [1, 640])
def test_the_units_of_an_output_do_not_matter_if_the_loss_divides_them_out(x, pixels):
    labels, boxes = torch.randint(10, (32,)), torch.rand(32, 4)

    def run(m, x):
        error = l1_loss(pixels * m.locate(x).sigmoid(), pixels * boxes) / pixels
        return cross_entropy(m.classify(x), labels) + error

    model = Net(run, classify=plain(3), locate=nn.Linear(64, 4))
    assert diagnose(model, x).findings == ()


def test_a_loss_on_distances_does_not_earn_large_outputs(x):
    def run(m, *three):
        return triplet_margin_loss(*map(m.embed, three))

    batch = x, x + torch.randn_like(x), torch.randn_like(x)
    assert diagnose(Net(run, embed=plain(3)), *batch).ok
    report = diagnose(Net(run, embed=plain(3, normal(1))), *batch)
    assert summary(report) == [("error", "exploding")]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_routes_by_the_same_noise_twice(x, reentrant):
    def route(m, h):
        chosen = (m.gate(h) + torch.randn(32, 2)).argmax(1).nonzero()[:, 0]
        return h.index_add(0, chosen, m.expert(h[chosen]))

    def run(m, x):
        return checkpoint(route, m, m.stem(x), use_reentrant=reentrant)

    parts = {
        "stem": nn.Linear(64, 8),
        "gate": nn.Linear(8, 2),
        "expert": nn.Linear(8, 8),
    }
    expected = diagnose(Net(lambda m, x: route(m, m.stem(x)), **parts), x)
    assert diagnose(Net(run, **parts), x).layers == expected.layers


def test_the_loss_may_hold_a_reentrant_checkpoint(x):
    def loss(y):
        return checkpoint(torch.square, y, use_reentrant=True).mean()

    assert diagnose(plain(3), x, loss=loss).findings == ()


@pytest.mark.parametrize(
    "drop",
    [
        lambda x: x * (torch.rand_like(x) > 0.2) / 0.8,
        lambda x: (torch.rand(x.shape) > 0.2).float() * x / 0.8,
        lambda x: x.clone().mul_(torch.empty_like(x).bernoulli_(0.8).div_(0.8)),
        lambda x: x * torch.bernoulli(torch.full_like(x, 0.8)) / 0.8,
    ],
)
@pytest.mark.parametrize("init", [he, None])
def test_dropout_may_be_written_by_hand(x, drop, init):
    layers = [*plain(12, init)]

    def with_dropout(drop):
        after = Net(lambda m, x: drop(x.relu()))
        return nn.Sequential(*(after if type(m) is nn.ReLU else m for m in layers))

    expected = diagnose(with_dropout(partial(nn.functional.dropout, p=0.2)), x)
    report = diagnose(with_dropout(drop), x)
    assert summary(report) == summary(expected) == [("error", "vanishing")] * (not init)
    first, like = report.layers[0].gradient, expected.layers[0].gradient
    assert 0.5 < first / like < 2


def test_a_mask_still_sets_the_type_of_its_product(x):
    def run(m, x):
        mask = (torch.rand(32, 64) > 0.2).float()
        return m.head(mask * m.stem(x.bfloat16()))

    model = Net(run, stem=nn.Linear(64, 64).bfloat16(), head=nn.Linear(64, 4))
    assert diagnose(model, x).findings == ()


def test_a_product_may_be_written_into_its_mask(x):
    def run(m, x):
        kept = torch.empty(32, 64).bernoulli_(0.8)
        kept.mul_(m.stem(x))
        return m.head(kept)

    model = Net(run, stem=nn.Linear(64, 64), head=nn.Linear(64, 4))
    assert diagnose(model, x).findings == ()


def test_a_large_factor_is_not_excused_by_being_spread_over_many_outputs(x):
    heads = nn.ModuleList(nn.Linear(64, 10) for _ in range(8))
    model = Net(lambda m, x: [200 * head(x) for head in m.heads], heads=heads)
    loss = partial(cross_entropy, target=torch.randint(10, (32,)))
    report = diagnose(model, x, loss=lambda outputs: sum(map(loss, outputs)))
    assert summary(report) == [("error", "output-scale")]


def test_a_checkpoint_in_another_thread_keeps_its_gradient(x):
    def work():
        ones = torch.ones(64, requires_grad=True)
        dropped = nn.Sequential(nn.Dropout(), nn.Tanh())
        y = checkpoint(dropped, ones, use_reentrant=False)
        y.sum().backward()
        return ones.grad, 2 * (y != 0) * (1 - y.detach() ** 2)

    def run(m, x):
        with ThreadPoolExecutor() as pool:
            results.append(pool.submit(work).result())
        return m.body(x)

    results = []
    diagnose(Net(run, body=plain(3)), x)
    torch.testing.assert_close(*results[0])
