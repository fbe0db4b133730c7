"""Starts that look alike to a simple check, and that diagnose must tell apart."""

import math
from functools import partial

import pytest
import torch
from nets import Net, summary
from torch import nn
from torch.nn.functional import cross_entropy, layer_norm, mse_loss

from benchmarks.zoo import architectures as zoo
from benchmarks.zoo.architectures import constant, he, normal, plain, refill
from benchmarks.zoo.unusual import class_token, zero_gains
from benchmarks.zoo.wired import matrices
from initlab import diagnose
from initlab.models import mlp
from initlab.signals import propagate


def zeroed(model, *endings):
    return refill(model, dict.fromkeys(endings, constant(0)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "make",
    [
        lambda: zeroed(plain(4), "6.weight"),
        lambda: zeroed(zoo.residual(6), "branch.2.weight", "head.weight"),
        lambda: zeroed(zoo.residual(3, tail=lambda: nn.LayerNorm(32)), "3.weight"),
        lambda: zoo.residual(3, scale=0.0),
        lambda: zoo.adapted(zoo.lecun, constant(0)),
    ],
)
def test_zeros_that_block_only_the_gradient_take_one_pass(x, make, dtype):
    model, passes = make().to(dtype), []
    model.register_forward_pre_hook(lambda *_: passes.append(1))
    assert diagnose(model, x.to(dtype)).findings == ()
    assert len(passes) == 1


def test_the_table_shows_the_first_steps_gradients_behind_a_zero(x):
    def loss(out):
        return (out - 1).square().mean()

    model = zeroed(plain(4), "4.weight")
    nn.init.ones_(model[4].bias)
    expected = [
        d.square().mean().sqrt().item() for d in propagate(model, x, loss).delta
    ]
    layers = diagnose(model, x, loss=loss).layers[::2]
    assert expected[0] == 0 < expected[2]
    assert [layer.gradient for layer in layers] == pytest.approx(
        expected, rel=1e-4, abs=0
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_zeros_wake_under_autocast_and_leave_nothing_in_its_cache(x, dtype):
    model = zeroed(zoo.residual(2), "branch.2.weight", "head.weight", "head.bias")
    with torch.autocast("cpu", dtype):
        assert diagnose(model, x).findings == ()
        assert not model(x).any()


@pytest.mark.parametrize(
    ("gate", "wakes"),
    [(torch.tanh, True), (torch.relu, False), (torch.square, False), (abs, False)],
)
def test_a_function_of_a_zero_wakes_only_if_it_has_a_slope(x, gate, wakes):
    model = Net(
        lambda m, x: m.head(x + gate(m.gain) * m.branch(x)),
        gain=nn.Parameter(torch.zeros(1)),
        branch=mlp([64] * 3, init=he),
        head=nn.Linear(64, 10),
    )
    assert summary(diagnose(model, x)) == ([] if wakes else [("error", "no-gradient")])


@pytest.mark.parametrize("layer", [0, 2, 6])
def test_a_dead_relu_is_named_where_it_dies(x, layer):
    model = plain(6)
    nn.init.constant_(model[layer].bias, -30)
    (finding,) = diagnose(model, x).findings
    assert (finding.kind, finding.module) == ("no-gradient", str(layer + 1))


def test_one_output_that_cannot_see_the_input_is_an_error(x):
    def run(m, x):
        code = m.encoder(x)
        return m.out(m.decoder(code).relu()), code

    decoder = refill(nn.Linear(10, 16), {"bias": constant(-30)})
    model = Net(run, encoder=plain(4), decoder=decoder, out=nn.Linear(16, 64))
    (finding,) = diagnose(model, x).findings
    assert (finding.severity, finding.module) == ("error", "decoder")


def test_a_zero_head_does_not_change_the_verdict_on_the_body(x):
    stem = refill(nn.Linear(64, 64), {"weight": normal(1e-4)})
    model = nn.Sequential(stem, nn.LayerNorm(64), nn.Linear(64, 10))
    assert diagnose(model, x).ok and diagnose(zeroed(model, "2.weight"), x).ok
    assert not diagnose(zeroed(plain(14, None), "26.weight"), x).ok


def test_a_frozen_zero_is_named(x):
    model = zeroed(plain(3), "2.weight")
    model[2].requires_grad_(False)
    assert "2.weight is zero and frozen" in diagnose(model, x).findings[0].message


def test_a_zero_head_does_not_hide_a_chaotic_body(x):
    model = zeroed(zoo.batch_normed(32), "62.weight")
    nn.init.normal_(model[62].bias)
    assert summary(diagnose(model, x)) == [("error", "exploding")]


@pytest.mark.parametrize(("depth", "severity"), [(2, "warning"), (5, "error")])
def test_constant_weights_are_found_although_the_biases_differ(x, depth, severity):
    model = matrices(plain(depth, None), constant(0.02))
    assert summary(diagnose(model, x)) == [(severity, "symmetric")]


@pytest.mark.parametrize("depth", [2, 5])
@pytest.mark.parametrize("affine", [False, True])
def test_constant_weights_that_a_normalization_cancels_are_one_cause(x, depth, affine):
    centred = zoo.then(partial(nn.LayerNorm, 64, elementwise_affine=affine), nn.ReLU)
    model = plain(depth, constant(0.5), centred)
    assert summary(diagnose(model, x)) == [("error", "symmetric")]


def test_constant_layers_side_by_side_have_no_hidden_clones(x):
    heads = matrices(nn.ModuleList(nn.Linear(64, 1) for _ in range(4)), constant(0.01))
    model = Net(lambda m, x: [head(x) for head in m.heads], heads=heads)
    assert diagnose(model, x).findings == ()


def test_clones_are_found_when_the_weight_multiplies_from_the_left(x):
    model = Net(
        lambda m, x: (m.head @ (m.hidden @ x[..., None]).tanh())[..., 0],
        hidden=nn.Parameter(torch.randn(64).repeat(16, 1) / 8),
        head=nn.Parameter(torch.randn(10, 1).repeat(1, 16) / 16),
    )
    assert summary(diagnose(model, x)) == [("error", "symmetric")]


def test_constant_tables_in_a_dot_product_are_clones(x):
    tables = {name: matrices(nn.Embedding(20, 16), constant(0.1)) for name in "ab"}
    model = Net(lambda m, t: (m.a(t[:, 0]) * m.b(t[:, 1])).sum(-1), **tables)
    report = diagnose(model, torch.randint(20, (32, 2)))
    assert summary(report) == [("error", "symmetric")]


def test_copied_tables_are_found_behind_a_padding_row(x):
    tables = {name: nn.Embedding(20, 32, padding_idx=0) for name in "ab"}
    tables["b"].load_state_dict(tables["a"].state_dict())
    model = Net(lambda m, t: m.a(t) + m.b(t), **tables)
    report = diagnose(model, torch.randint(20, (8, 4)))
    assert summary(report) == [("warning", "copied-layers")]


@pytest.mark.parametrize("change", [lambda x: x / 100, lambda x: x + 30])
def test_inputs_that_hardly_vary_are_an_error_unless_a_batch_norm_mends_them(x, change):
    layer_normed = zoo.then(lambda: nn.LayerNorm(64), nn.ReLU)
    for model in [plain(8), plain(6, zoo.lecun, nn.Tanh), plain(5, he, layer_normed)]:
        assert summary(diagnose(model, change(x))) == [("error", "input-scale")]
    report = diagnose(zoo.batch_normed(5), change(x))
    assert summary(report) == [("warning", "input-scale")]


def test_a_raw_second_argument_is_blamed_on_the_data(x):
    model = Net(lambda m, x, y: m.one(x) + m.two(y), one=plain(2), two=plain(2))
    (finding,) = diagnose(model, x, 255 * x).findings
    assert (finding.kind, finding.module) == ("input-scale", "two.0")


def test_a_small_class_token_beside_large_ones_is_not_chaos(x):
    def run(m, x):
        tokens = torch.cat([m.token.expand(len(x), 1, 16), m.embed(x)], 1) + m.places
        return m.head(m.norm(m.block(tokens)[:, 0]))

    model = Net(
        run,
        token=nn.Parameter(torch.randn(16) / 50),
        places=nn.Parameter(torch.randn(9, 16) / 50),
        embed=nn.Linear(8, 16),
        block=nn.TransformerEncoderLayer(
            16, 2, 32, 0, batch_first=True, norm_first=True
        ),
        norm=nn.LayerNorm(16),
        head=nn.Linear(16, 10),
    )
    report = diagnose(model, 255 * x.view(32, 8, 8))
    assert summary(report) == [("warning", "input-scale")]


def test_the_loss_decides_how_large_an_output_may_be(x):
    model = refill(plain(2), {"2.weight": normal(2)})
    labels, targets = torch.randint(10, (32,)), torch.randn(32, 10)
    lenient = diagnose(model, x, loss=lambda out: cross_entropy(out, labels))
    strict = diagnose(model, x, loss=lambda out: mse_loss(out, targets))
    fitting = diagnose(model, x, loss=lambda out: mse_loss(out, 100 * targets))
    assert summary(lenient) == summary(fitting) == [("warning", "output-scale")]
    assert summary(strict) == [("error", "output-scale")]
    one_number = refill(mlp([64, 64, 1], init=he), {"2.weight": normal(3)})
    assert summary(diagnose(one_number, x)) == [("error", "output-scale")]


def test_confident_outputs_are_a_fault_only_if_they_are_mistakes(x):
    model = refill(plain(2), {"2.weight": normal(5)})
    right, wrong = model(x).argmax(1), model(x).argmin(1)
    assert summary(diagnose(model, x, loss=lambda y: cross_entropy(y, right))) == []
    report = diagnose(model, x, loss=lambda y: cross_entropy(y, wrong))
    assert summary(report) == [("error", "output-scale")]


@pytest.mark.parametrize("fill", [-1e9, -math.inf])
def test_masked_scores_do_not_excuse_confident_mistakes(x, fill):
    model = Net(
        lambda m, x: m.head(x).masked_fill(torch.arange(10) > 7, fill),
        head=refill(nn.Linear(64, 10), {"weight": normal(10)}),
    )
    loss = partial(cross_entropy, target=torch.randint(8, (32,)))
    assert summary(diagnose(model, x, loss=loss)) == [("error", "output-scale")]


def test_a_regression_that_fits_large_targets_has_earned_its_outputs(x):
    model = refill(mlp([64, 64, 1], init=he), {"2.weight": normal(20)})
    for _ in range(10):
        targets = model(x).detach() + 10 * torch.randn(32, 1)
        assert diagnose(model, x, loss=partial(mse_loss, target=targets)).ok


def test_large_outputs_are_not_excused_by_a_loss_that_they_have_saturated(x):
    model = refill(plain(2), {"2.weight": normal(10)})
    targets = torch.randint(2, (32, 10)).float()
    report = diagnose(model, x, loss=lambda y: mse_loss(y.sigmoid(), targets))
    assert summary(report) == [("error", "output-scale")]


def test_a_shift_of_all_of_an_examples_scores_is_not_confidence(x):
    model = plain(2)
    model[2].weight.data += 20 * torch.randn(64)  # As in trained GPT-2.
    assert model(x).mean(1).std() > 50
    assert summary(diagnose(model, x)) == []


def test_the_fix_for_a_large_output_names_what_sets_its_size(x):
    flat = Net(
        lambda m, x: torch.addmm(m.bias, x, m.weight),
        bias=nn.Parameter(torch.zeros(10)),
        weight=nn.Parameter(3 * torch.randn(64, 10)),
    )
    normed = nn.Sequential(
        refill(nn.Linear(64, 64), {"weight": normal(1)}),
        refill(nn.LayerNorm(64), {"weight": constant(8)}),
    )
    beside = Net(
        lambda m, x: (m.head(x), layer_norm(m.side(x), [64])),
        head=refill(nn.Linear(64, 10), {"weight": normal(2)}),
        side=refill(nn.Linear(64, 64), {"weight": normal(10)}),
    )
    for model, name in [
        (flat, "weight"),
        (normed, "1.weight"),
        (beside, "head.weight"),
    ]:
        (finding,) = diagnose(model, x).findings
        assert finding.fix.split()[1] == name
        model.get_parameter(name).data /= finding.measured
        assert summary(diagnose(model, x)) == []


def test_saturation_inside_attention_is_seen(x):
    attention = refill(zoo.Transformer(1), {"in_proj_weight": normal(1)})
    report = diagnose(attention, torch.randint(64, (8, 8)))
    assert summary(report) == [("error", "saturation")]


@pytest.mark.parametrize("squash", [torch.sigmoid, lambda z: z.softmax(-1)])
def test_a_router_that_masks_all_but_one_expert_is_not_saturated(x, squash):
    def route(m, x):
        scores = m.router(x)
        best = scores == scores.amax(-1, keepdim=True)
        return x + m.body(x) * squash(scores.where(best, -math.inf)).sum(-1, True)

    blocks = [
        Net(route, router=nn.Linear(64, 16), body=nn.Linear(64, 64)) for _ in range(3)
    ]
    report = diagnose(nn.Sequential(*blocks, nn.Linear(64, 10)), x)
    assert report.ok and "saturation" not in dict(map(reversed, summary(report)))


def test_padding_that_leaves_one_key_is_not_saturation(x):
    padding = (torch.arange(4) > 0) & (torch.arange(8)[:, None] > 0)
    model = Net(
        lambda m, x: m.attend(x, x, x, key_padding_mask=padding)[0],
        attend=nn.MultiheadAttention(64, 4, batch_first=True),
    )
    assert diagnose(model, x.view(8, 4, 64)).findings == ()


def test_gates_held_shut_and_squashed_inputs_are_no_error(x):
    def gated():
        gate = refill(nn.Linear(64, 64), {"bias": constant(-8)})
        return Net(lambda m, x: x + m.gate(x).sigmoid() * x, gate=gate)

    (finding,) = diagnose(nn.Sequential(gated(), gated(), plain(2)), x).findings
    assert finding.severity == "warning" and "bias" in finding.fix
    squash = Net(
        lambda m, x: m.body((99 * x).tanh() * (99 * x).sigmoid()), body=plain(2)
    )
    assert diagnose(squash, x).findings == ()


def test_a_class_token_behind_layer_scale_is_not_a_vanishing_signal(x):
    model = Net(
        lambda m, x: m.head(m.token + m.gain * m.body(x)),
        token=nn.Parameter(torch.randn(64) / 4),
        gain=nn.Parameter(torch.full((64,), 1e-5)),
        body=mlp([64] * 3, init=he),
        head=nn.Linear(64, 10),
    )
    assert diagnose(model, x).findings == ()


@pytest.mark.parametrize(("std", "severity"), [(1, "warning"), (30, "error")])
def test_a_layer_scale_with_no_way_round_is_named(x, std, severity):
    model = class_token(std)
    (finding,) = diagnose(model, x).findings
    assert finding.severity == severity and finding.fix.startswith("start gain ")


def test_a_layer_scale_on_a_branch_is_not_blamed_for_a_faint_stream(x):
    model = nn.Sequential(*plain(12, None)[:-1], zoo.residual(2, scale=1e-5))
    (finding,) = diagnose(model, x).findings
    assert finding.kind == "vanishing" and "scale" not in finding.fix


def test_a_zero_gain_before_the_head_is_not_a_vanishing_signal(x):
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 10))
    assert diagnose(zeroed(model, "1.weight"), x).findings == ()


def test_a_result_that_is_thrown_away_is_not_a_detached_one(x):
    model = Net(
        lambda m, x: (m.pooler(x), m.main(x))[1], pooler=plain(6), main=plain(2)
    )
    report = diagnose(model, x)
    assert report.findings == () and "12 trainable parameters" in report.unseen[0]


@pytest.mark.parametrize(
    "cut", [torch.Tensor.detach, lambda h: h.data, lambda h: (h > 0).float()]
)
def test_each_way_to_cut_the_graph_is_found(x, cut):
    model = Net(
        lambda m, x: m.head(cut(m.body(x))), body=plain(4), head=nn.Linear(10, 3)
    )
    assert summary(diagnose(model, x)) == [("error", "no-gradient")]


def test_a_detached_branch_beside_a_trained_one_is_a_warning(x):
    model = Net(
        lambda m, x: m.teacher(x).detach() - m.pupil(x),
        teacher=plain(4),
        pupil=plain(2),
    )
    assert summary(diagnose(model, x)) == [("warning", "no-gradient")]


def test_a_parameter_with_no_entries_is_not_a_dead_zero(x):
    model = Net(
        lambda m, x: x @ torch.cat([m.weight, m.extra]),
        weight=nn.Parameter(torch.randn(64, 10) / 8),
        extra=nn.Parameter(torch.empty(0, 10)),
    )
    assert diagnose(model, x).findings == ()


def test_a_deep_stack_that_merges_its_examples_gets_a_warning(x):
    normed = plain(40, None, zoo.then(lambda: nn.LayerNorm(64), nn.ReLU))
    assert summary(diagnose(normed, x)) == [("warning", "vanishing")]
    assert diagnose(plain(40, nn.init.orthogonal_, nn.Tanh), x).findings == ()


@pytest.mark.filterwarnings("error")
def test_a_compiled_model_is_judged_like_a_plain_one(x):
    model = torch.compile(plain(14, None), backend="eager")
    assert summary(diagnose(model, x)) == [("error", "vanishing")]


@pytest.mark.parametrize(("zeroed", "dead"), [(16, 0), (32, 32), (48, 32)])
def test_zero_queries_and_keys_are_found_inside_a_packed_matrix(zeroed, dead):
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(16, 2, 32, 0, batch_first=True)
    block.self_attn.in_proj_weight.data[:zeroed] = 0
    x = torch.randn(8, 6, 16)
    findings = diagnose(block, x).findings

    optimizer = torch.optim.SGD(block.parameters(), 0.1)
    for _ in range(5):
        (block(x) * torch.randn_like(x)).mean().backward()
        optimizer.step()
    assert (~block.self_attn.in_proj_weight.any(1)).sum() == dead
    expected = [("no-gradient", "self_attn", "32 of the 48")] if dead else []
    assert [(f.kind, f.module, f.message[:12]) for f in findings] == expected


def test_a_large_temperature_is_named_and_not_the_layer_before_it(x):
    model = Net(
        lambda m, x: m.scale.exp() * nn.functional.normalize(m.body(x)),
        body=plain(2),
        scale=nn.Parameter(torch.tensor(1 / 0.07)),
    )
    (finding,) = diagnose(model, x).findings
    assert finding.kind == "output-scale" and finding.fix.startswith("start scale ")
    model.scale.data -= math.log(finding.measured)
    assert diagnose(model, x).findings == ()


def test_small_normalization_gains_are_named(x):
    model = zoo.batch_normed(3)
    norms = [m for m in model.modules() if isinstance(m, nn.BatchNorm1d)]
    refill(model, {"": normal(0.01)})
    (finding,) = diagnose(model, x).findings
    assert model.get_submodule(finding.module) is norms[0] and "gains" in finding.fix


def test_raw_data_that_go_straight_into_a_batch_norm_are_no_explosion(x):
    model = nn.Sequential(nn.BatchNorm1d(64), plain(3))
    assert diagnose(model, 1e4 * x + 5e4).findings == ()


def test_the_slices_of_cross_attention_are_not_steps_in_time(x):
    attention = nn.MultiheadAttention(8, 2, batch_first=True).double()
    queries = x.view(32, 8, 8).double()
    memory = queries[:, :1] + 1e-8 * queries  # Alike, so queries get little gradient.
    assert diagnose(attention, queries, memory, memory).findings == ()


def test_two_zeros_that_only_a_bias_connects_get_a_warning(x):
    def with_branch(*zeros):
        branch = zeroed(mlp([64, 64, 64]), *zeros)
        parts = {"branch": branch, "head": nn.Linear(64, 10)}
        return Net(lambda m, x: m.head(x + m.branch(x)), **parts)

    (finding,) = diagnose(with_branch("0.weight", "2.weight"), x).findings
    assert (finding.severity, finding.module) == ("warning", "branch.2")
    assert diagnose(with_branch("2.weight"), x).findings == ()


def test_a_zero_gain_behind_another_is_named(x):
    branch = nn.Sequential(nn.Linear(64, 64, False), nn.BatchNorm1d(64), nn.ReLU())
    stem = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64))
    parts = {"stem": stem, "branch": branch, "head": nn.Linear(64, 10)}
    model = Net(lambda m, x: m.head((h := m.stem(x)) + m.branch(h)), **parts)
    (finding,) = diagnose(zeroed(model, "1.weight"), x).findings
    assert finding.module == "branch.1" and "branch.1.weight" in finding.fix


@pytest.mark.parametrize(("count", "severity"), [(2, "warning"), (4, "error")])
def test_zero_gains_that_wake_one_by_one_are_named(x, count, severity):
    (finding,) = diagnose(zero_gains(count), x).findings
    assert finding.severity == severity and finding.fix.startswith("start 1.0.weight")
