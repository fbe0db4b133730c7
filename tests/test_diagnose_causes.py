"""If one tensor spoils a sound start, the fix names it and no innocent one."""

from functools import partial

import pytest
import torch
from nets import Net, summary
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from benchmarks.zoo.architectures import constant, he, lecun, normal, plain, refill
from initlab import diagnose

pytestmark = pytest.mark.usefixtures("x")  # It seeds the draws.


def named_by_the_error(model, batch):
    error, *_ = diagnose(model, batch).findings
    assert error.severity == "error"
    words = error.fix.replace(",", " ").split()
    return [name for name, _ in model.named_parameters() if name in words]


def tanh():
    return plain(5, lecun, nn.Tanh)


def normalized():
    return plain(4, he, lambda: nn.Sequential(nn.LayerNorm(64), nn.ReLU()))


def zero_head():
    return refill(plain(4), {"6.weight": constant(0)})


def zero_branch():
    def run(m, x):
        hidden = m.first(x)
        return m.head(m.last(hidden + m.branch(hidden)).relu())

    layers = {name: nn.Linear(64, 64) for name in ("first", "branch", "last", "head")}
    zeros = dict.fromkeys(["branch.weight", "branch.bias"], constant(0))
    return refill(Net(run, **layers), zeros)


def adapted():
    def run(m, x):
        return m.head((m.base(x) + m.up(m.down(x))).relu())

    layers = {name: nn.Linear(64, 64) for name in ("base", "down", "up", "head")}
    return refill(Net(run, **layers), {"up.weight": normal(1e-4)})


def recurrent():
    return Net(
        lambda m, x: m.head(m.rnn(x.view(-1, 8, 8))[0][:, -1]),
        rnn=nn.GRU(8, 24, batch_first=True),
        head=nn.Linear(24, 10),
    )


def gated():
    def run(m, x):
        for values in (m.first, m.last):
            x = F.linear(x, values * m.gates.sigmoid())
        return x

    first, last = (nn.Parameter(torch.randn(64, 64) / 4) for _ in range(2))
    return Net(run, first=first, last=last, gates=nn.Parameter(torch.zeros(64, 64)))


def radial():
    return Net(
        lambda m, x: m.head((-(x[:, None] - m.centres).square().mean(-1)).exp()),
        centres=nn.Parameter(torch.randn(32, 64) / 4),
        head=nn.Linear(32, 10),
    )


def quantized():
    def run(m, x):
        code = m.encode(x).tanh().view(-1, 2)
        rows = m.book(torch.cdist(code, m.book.weight).argmin(1))
        return m.decode((rows + (code - code.detach())).view(len(x), -1))

    book, decode = nn.Embedding(32, 2), nn.Linear(64, 10)
    return Net(run, encode=nn.Linear(64, 64), book=book, decode=decode)


def weight_normed():
    model = plain(3)
    parametrizations.weight_norm(model[2])
    return model


@pytest.mark.parametrize(
    ("make", "name", "spoil"),
    [
        (partial(plain, 6), "4.weight", normal(200)),
        (partial(plain, 6), "4.bias", constant(-30)),
        (tanh, "4.bias", constant(-30)),
        (normalized, "3.0.bias", constant(-30)),
        (zero_head, "2.bias", constant(-30)),
        (zero_branch, "last.bias", constant(-30)),
        (adapted, "base.bias", constant(-30)),
        (recurrent, "rnn.bias_ih_l0", lambda bias: bias.data[24:48].fill_(10)),
        (gated, "gates", constant(-10)),
        (radial, "centres", normal(100)),
        (quantized, "encode.bias", constant(20)),
        (weight_normed, "2.parametrizations.weight.original1", constant(0)),
    ],
)
def test_one_spoiled_tensor_is_named(x, make, name, spoil):
    model = make()
    assert diagnose(model, x).ok
    spoil(model.get_parameter(name))
    assert named_by_the_error(model, x) == [name]


@pytest.mark.parametrize("std", [1e-7, 1e-4, 0.01, 1, 100])
def test_no_one_tensor_is_named_if_all_are_wrong(x, std):
    assert named_by_the_error(plain(6, normal(std)), x) == []


def test_the_fix_for_two_zeros_in_a_row_keeps_only_one(x):
    zeros = dict.fromkeys(["2.weight", "4.weight"], constant(0))
    (error,) = diagnose(refill(plain(3, None, nn.Tanh), zeros), x).findings
    assert error.fix.startswith("keep the last zero, and draw the weights before it")


def test_an_exponent_is_zeroed_and_not_divided(x):
    model = Net(lambda m, x: x * m.log_scale(x).exp(), log_scale=nn.Linear(64, 64))
    nn.init.normal_(model.log_scale.weight, std=0.7)
    (error,) = diagnose(model, x).findings
    assert error.fix.startswith("start log_scale.weight at zero")
    nn.init.zeros_(model.log_scale.weight)
    assert diagnose(model, x).findings == ()


def test_a_constant_spread_of_noise_is_no_constant_weight(x):
    def noisy():
        def run(m, x):
            return m.mean(x) + F.linear(x, m.spread * torch.randn_like(m.spread))

        spread = nn.Parameter(torch.full((64, 64), 0.017))
        return Net(run, mean=nn.Linear(64, 64), spread=spread)

    model = nn.Sequential(noisy(), nn.Tanh(), noisy())
    for layer in model[::2]:
        nn.init.normal_(layer.mean.weight, std=0.02)
    assert "symmetric" not in [kind for _, kind in summary(diagnose(model, x))]


def test_a_zero_vector_field_is_no_lost_memory(x):
    def run(m, x):
        state = m.enter(x)
        for _ in range(4):
            state = state + m.field(state + m.field(state) / 8) / 4
        return m.head(state)

    field = nn.Sequential(nn.Linear(24, 32), nn.Softplus(), nn.Linear(32, 24))
    model = Net(run, enter=nn.Linear(64, 24), field=field, head=nn.Linear(24, 10))
    zeros = dict.fromkeys(["field.2.weight", "field.2.bias"], constant(0))
    assert diagnose(refill(model, zeros), x).findings == ()


def test_a_mask_does_not_make_identical_examples_differ():
    model = Net(
        lambda m, tokens, mask: m.head(m.block(m.table(tokens), mask)),
        table=nn.Embedding(50, 32),
        block=nn.TransformerEncoderLayer(32, 4, 64, batch_first=True),
        head=nn.Linear(32, 50),
    )
    tokens = torch.randint(50, (1, 8)).repeat(32, 1)
    mask = nn.Transformer.generate_square_subsequent_mask(8)
    assert summary(diagnose(model, tokens, mask)) == [("error", "no-evidence")]


def test_examples_may_differ_in_a_later_argument_alone(x):
    model = Net(lambda m, canvas, x: m.body(canvas + x), body=plain(3))
    assert diagnose(model, torch.zeros_like(x), x).findings == ()


def test_one_user_with_many_items_is_a_batch_of_different_examples():
    model = Net(
        lambda m, users, items: (m.users(users) * m.items(items)).sum(1) + m.bias,
        users=nn.Embedding(50, 8),
        items=nn.Embedding(50, 8),
        bias=nn.Parameter(torch.zeros(1)),
    )
    assert diagnose(model, torch.full((32,), 3), torch.arange(32)).findings == ()


def test_the_batch_is_blamed_only_for_its_own_scale(x):
    model = refill(radial(), {"centres": normal(2)})
    assert diagnose(model, x).findings[0].fix.startswith("set centres so that")
    two = Net(lambda m, a, b: m.a(a) + m.b(b), a=plain(1), b=plain(1))
    fixes = [finding.fix for finding in diagnose(two, x, 300 * x + 1000).findings]
    assert fixes[0].startswith("standardize each feature")
