"""What diagnose measures and reports, on models of every shape."""

import json
import math
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass

import matplotlib.pyplot as plt
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nets import Net, summary
from torch import nn
from torch.nn.functional import cross_entropy, dropout
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from benchmarks.zoo.architectures import (
    RawMatrices,
    Recurrent,
    Transformer,
    batch_normed,
    constant,
    normal,
    plain,
    refill,
    residual,
)
from initlab import diagnose
from initlab.signals import propagate
from initlab.tracing import size_of

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


@dataclass
class Output:
    logits: torch.Tensor
    label: str = "text"


def rms(tensor):
    return tensor.detach().double().square().mean().sqrt().item()


@pytest.mark.parametrize("shape", [(32, 64), (4, 8, 64)])
def test_layers_match_a_hand_written_pass_despite_in_place_relu(x, shape):
    x = x.view(shape)
    model = plain(4, activation=lambda: nn.ReLU(inplace=True))
    expected = propagate(model, x, rms_loss := lambda out: out.square().mean())
    layers = diagnose(model, x, loss=rms_loss).layers
    assert [layer.name for layer in layers] == list("0123456")
    for layer, z, delta in zip(layers[::2], expected.z, expected.delta, strict=True):
        assert layer.rms == pytest.approx(rms(z), rel=1e-4)
        assert layer.variation == pytest.approx(rms(z - z.mean(0)), rel=1e-4)
        assert layer.gradient == pytest.approx(rms(delta), rel=1e-4)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.integers(-30, 30), st.integers(-3, 4), st.integers(2, 9))
def test_sizes_are_accurate_at_any_scale_and_offset(exponent, offset, examples):
    torch.manual_seed(0)
    signal = (torch.randn(examples, 7) + 10.0**offset) * 10.0**exponent
    exact = signal.double()
    expected = (rms(exact), rms(exact - exact.mean(0)))
    assert size_of(signal) == pytest.approx(expected, rel=1e-3, abs=0)


def test_a_reused_module_has_one_row_per_call_in_execution_order(x):
    model = Net(
        lambda m, x: m.last(m.first(m.first(x).tanh())),
        last=nn.Linear(64, 3),
        first=nn.Linear(64, 64),
    )
    rows = [(layer.name, layer.operation) for layer in diagnose(model, x).layers]
    linear = ("first", "linear")
    assert rows == [linear, ("", "tanh"), linear, ("last", "linear")]


def test_a_child_whose_error_is_caught_is_not_blamed_for_later_calls(x):
    def run(m, x):
        with suppress(RuntimeError):
            return m.wrong_width(x)
        return x @ m.weight

    weight = nn.Parameter(torch.randn(64, 3))
    model = Net(run, wrong_width=nn.Linear(5, 3), weight=weight)
    assert [layer.name for layer in diagnose(model, x).layers] == [""]


def test_raw_parameters_and_functional_activations_are_seen(x):
    layers = diagnose(RawMatrices(2, 2.0), x).layers
    assert [layer.operation for layer in layers] == ["matmul", "relu"] * 2 + ["matmul"]


def test_data_written_into_a_learned_template_are_followed(x):
    def forward(m, x):
        tokens = m.template.repeat(len(x), 1)
        tokens[:, 1:] = x[:, 1:]
        return m.body(tokens)

    template = nn.Parameter(torch.ones(1, 64))
    model = Net(forward, template=template, body=plain(14, None))
    assert summary(diagnose(model, x)) == [("error", "vanishing")]


def test_both_projections_of_attention_are_seen(x):
    tokens = x.view(8, 4, 64)
    report = diagnose(nn.MultiheadAttention(64, 4).eval(), tokens, tokens, value=tokens)
    assert report.ok
    assert [layer.operation for layer in report.layers].count("linear") == 2


@pytest.mark.parametrize(
    "pack", [lambda y: (None, [y]), lambda y: {"y": y, "n": y.argmax()}, Output]
)
@pytest.mark.parametrize(("init", "ok"), [(normal(0.18), True), (normal(0.01), False)])
def test_structured_outputs(x, pack, init, ok):
    model = Net(lambda m, x: pack(m.body(x)), body=plain(6, init))
    assert diagnose(model, x=x).ok is ok


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    ("init", "kinds"),
    [
        (nn.init.kaiming_normal_, []),
        (None, ["vanishing"]),
        (normal(0.001), ["vanishing"]),
        (constant(1 / 64), ["symmetric"]),
    ],
)
def test_the_verdict_is_the_same_in_any_precision(x, device, dtype, init, kinds):
    report = diagnose(plain(14, init).to(device, dtype), x.to(device, dtype))
    assert summary(report) == [("error", kind) for kind in kinds]


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_the_callers_mode_does_not_matter(x, context):
    model = batch_normed(6)
    expected = diagnose(model, x)
    with context():
        assert diagnose(model.eval(), x.clone()) == expected


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_model_is_judged_like_a_plain_one(x, reentrant):
    parts = {
        "stem": nn.Linear(64, 64),
        "body": plain(4, activation=lambda: nn.Sequential(nn.ReLU(), nn.Dropout(0.1))),
    }
    model = Net(
        lambda m, x: checkpoint(m.body, m.stem(x), use_reentrant=reentrant), **parts
    )
    report = diagnose(model, x)
    assert report.ok and all(layer.gradient for layer in report.layers)
    direct = diagnose(Net(lambda m, x: m.body(m.stem(x)), **parts), x)
    assert [row.rms for row in report.layers] == [row.rms for row in direct.layers]
    assert all(parameter.grad is None for parameter in model.parameters())
    assert "apply" not in vars(CheckpointFunction)


def test_a_non_reentrant_checkpoint_may_take_the_raw_input(x):
    model = Net(lambda m, x: checkpoint(m.body, x, use_reentrant=False), body=plain(4))
    report = diagnose(model, x)
    assert report.ok and all(layer.gradient for layer in report.layers)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_reentrant_checkpoint_on_the_raw_input_cuts_off_its_block(x):
    model = Net(
        lambda m, x: m.head(checkpoint(m.body, x, use_reentrant=True)),
        body=plain(4),
        head=nn.Linear(10, 3),
    )
    assert summary(diagnose(model, x)) == [("error", "no-gradient")]
    model(x).sum().backward()
    assert model.body[0].weight.grad is None


def test_dropout_noise_does_not_pass_for_signal(x):
    model = Net(
        lambda m, x: m.head(dropout(m.body(x), 0.5, m.training, inplace=True)),
        body=plain(20, None),
        head=nn.Linear(10, 3),
    )
    assert summary(diagnose(model, x)) == [("error", "vanishing")]


@pytest.mark.parametrize(
    ("init", "kinds"),
    [(None, []), (normal(0.001), ["vanishing"]), (normal(0.35), ["exploding"])],
)
def test_a_variational_layers_noise_has_its_size_but_no_variation(x, init, kinds):
    def run(m, x):
        mean, log_std = m.mean(x), m.log_std(x)
        return m.head(mean + log_std.exp() * torch.randn_like(log_std))

    model = Net(run, mean=plain(3, init), log_std=plain(3, init), head=nn.Linear(10, 3))
    assert summary(diagnose(model, x)) == [("error", kind) for kind in kinds]


@pytest.mark.parametrize("pick", [slice(1), 0])
def test_one_example_is_enough_for_a_gross_fault(x, pick):
    assert diagnose(plain(20), x[pick]).findings == ()
    assert summary(diagnose(plain(30, None), x[pick])) == [("error", "vanishing")]


def test_symmetry_needs_equal_incoming_and_outgoing_weights(x):
    model = plain(2)
    with torch.no_grad():
        model[0].weight[1] = model[0].weight[0]
        assert diagnose(model, x).findings == ()
        model[2].weight[:, 1] = model[2].weight[:, 0]
    (finding,) = diagnose(model, x).findings
    assert (finding.severity, finding.kind) == ("warning", "symmetric")
    assert (finding.module, finding.measured, finding.expected) == ("0", 63, 64)


def test_symmetry_is_found_behind_a_zero_head_and_in_raw_matrices(x):
    hidden = refill(plain(2), {"0.weight": constant(0.1), "2.weight": constant(0)})
    raw = refill(RawMatrices(2, 2.0), dict.fromkeys(["stack", "head"], constant(0.02)))
    for model in [hidden, raw]:
        assert summary(diagnose(model, x)) == [("error", "symmetric")]


def test_classes_absent_from_the_batch_are_not_symmetric_units(x):
    model = refill(plain(3), {"4.weight": constant(0)})
    labels = torch.zeros(32, dtype=torch.long)
    assert (
        diagnose(model, x, loss=lambda out: cross_entropy(out, labels)).findings == ()
    )


def test_copies_are_told_from_ties(x):
    model = plain(4)
    model[2].weight = model[0].weight
    model[4].weight = nn.Parameter(model[0].weight.detach())
    assert diagnose(model, x).findings == ()
    model[4].weight = nn.Parameter(model[0].weight.detach().clone())
    (finding,) = diagnose(model, x).findings
    assert (finding.kind, finding.module) == ("copied-layers", "4")


def test_two_causes_are_two_findings(x):
    zeros = dict.fromkeys(["branch.0.weight", "branch.2.weight"], constant(0))
    model = refill(residual(2), zeros | {"head.weight": normal(100)})
    assert summary(diagnose(model, x)) == [
        ("error", "no-gradient"),
        ("error", "output-scale"),
    ]


def test_an_unused_branch_is_reported_as_unseen(x):
    model = Net(
        lambda m, x: (m.main(x), m.ignored(x)),
        main=plain(2),
        ignored=plain(6),
        spare=plain(6),
    )
    report = diagnose(model, x, loss=lambda out: out[0].square().mean())
    assert report.findings == ()
    assert "24 trainable parameters" in report.unseen[0]


def test_a_detached_body_is_an_error_and_a_frozen_one_is_not(x):
    model = Net(
        lambda m, x: m.head(m.body(x).detach()), body=plain(4), head=nn.Linear(10, 3)
    )
    assert summary(diagnose(model, x)) == [("error", "no-gradient")]
    model.body.requires_grad_(False)
    assert diagnose(model, x).findings == ()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_no_evidence_is_never_ok(x):
    for model, batch in [
        (nn.ReLU(), x),
        (plain(2).requires_grad_(False), x),
        (plain(2), torch.ones_like(x)),
        (plain(2), torch.zeros(1, 64)),
        (torch.jit.script(plain(2)), x),
    ]:
        assert summary(diagnose(model, batch)) == [("error", "no-evidence")]
    normed = plain(2).append(nn.LayerNorm(10))
    assert summary(diagnose(normed, x, loss=torch.sum)) == [("error", "no-evidence")]
    unused = Net(lambda m, x: 2 * x, body=plain(2))
    assert summary(diagnose(unused, x)) == [("error", "no-gradient")]


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (lambda m, x: m.body(x).log(), "holds nan"),
        (lambda m, x: (0 * m.body(x)).sqrt(), "the gradient of"),
        (lambda m, x: m.body(x / m.scale), "holds nan"),
    ],
)
def test_non_finite_values_are_traced(x, forward, words):
    model = Net(forward, body=plain(2), scale=torch.tensor(0.0))
    (finding,) = diagnose(model, x).findings
    assert finding.kind == "non-finite" and words in finding.message


def test_a_stored_nan_is_named(x):
    model = Net(lambda m, x: m.body(x * m.gain), body=plain(2))
    model.register_buffer("gain", torch.tensor(math.nan))
    assert "gain holds nan" in diagnose(model, x).findings[0].message
    unused_in_training = batch_normed(2)
    unused_in_training[1][0].running_var[0] = math.nan
    assert "running_var holds nan" in str(diagnose(unused_in_training, x))
    x[3, 5] = math.nan
    assert "batch holds nan" in diagnose(plain(2), x).findings[0].message


@pytest.mark.parametrize("fill", [-math.inf, -1e9])
def test_masked_logits_are_no_fault(x, fill):
    model = Net(lambda m, x: m.body(x).masked_fill(x[:, :10] > 0, fill), body=plain(2))
    assert diagnose(model, x).findings == ()


@pytest.mark.parametrize("tail", [nn.Softmax(-1), nn.LogSoftmax(-1), nn.Sigmoid()])
def test_a_final_squashing_does_not_hide_a_large_output(x, tail):
    model = plain(3).append(tail)
    assert diagnose(model, x).findings == ()
    assert not diagnose(refill(model, {"4.weight": normal(10)}), x).ok


def test_a_tied_head_is_blamed_on_the_embedding(x):
    model = Transformer(1, tied=True, width=128)
    tokens = torch.randint(64, (4, 8))
    (finding,) = diagnose(model, tokens).findings
    assert finding.kind == "output-scale" and "tied embed.weight" in finding.fix
    nn.init.normal_(model.embed.weight, std=0.02)
    assert diagnose(model, tokens).findings == ()


def test_a_short_memory_is_a_warning_in_fused_and_unrolled_form(x):
    def unrolled(m, x):
        state = None
        for step in x.unbind(1):
            state = m.cell(step, state)
        return state[0]

    sequences = torch.randn(8, 100, 8)
    for model in [Recurrent(nn.LSTM), Net(unrolled, cell=nn.LSTMCell(8, 32))]:
        assert summary(diagnose(model, sequences)) == [("warning", "vanishing")]
        assert diagnose(model, sequences[:, :8]).findings == ()


def sequence_model(mixer, batch_first, turn=False):
    def run(m, x):
        h = m.embed(x).tanh()
        h = h.transpose(0, 1) if turn else h
        return m.head(m.mix(h, h, h)[0] if mixer == "attention" else m.mix(h)[0])

    torch.manual_seed(1)
    kind, size = (nn.MultiheadAttention, 2) if mixer == "attention" else (nn.GRU, 16)
    mix = kind(16, size, batch_first=batch_first)
    return Net(run, embed=nn.Linear(8, 16), mix=mix, head=nn.Linear(16, 4))


@pytest.mark.parametrize("mixer", ["attention", "recurrent"])
def test_variation_is_across_examples_whichever_axis_holds_them(x, mixer):
    # These differ far more from step to step than from example to example.
    batch = torch.randn(8, 8) + x.view(32, 8, 8) / 2
    reports = [
        diagnose(sequence_model(mixer, True), batch),
        diagnose(sequence_model(mixer, False), batch.transpose(0, 1)),
        diagnose(sequence_model(mixer, False, turn=True), batch),
    ]
    expected, *others = ([row.variation for row in r.layers] for r in reports)
    embedded = sequence_model(mixer, True).embed(batch)
    assert expected[0] == pytest.approx(embedded.var(0, False).mean().item() ** 0.5)
    assert others == [pytest.approx(expected, rel=1e-3)] * 2


def test_identical_examples_are_no_evidence_when_time_comes_first():
    batch = torch.randn(8, 1, 8).repeat(1, 8, 1)
    report = diagnose(sequence_model("recurrent", False), batch)
    assert summary(report) == [("error", "no-evidence")]


def test_to_dict_is_strict_json_even_with_nan(x):
    report = diagnose(refill(plain(2), {"0.bias": constant(math.nan)}), x)
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert data["ok"] is False and not report
    assert data["findings"][0]["measured"] == "nan"
    assert len(data["layers"]) == 3


def test_a_deep_report_prints_short(x):
    lines = str(diagnose(plain(50, None), x)).splitlines()
    assert lines[0].startswith("NOT OK: 1 error, 0 warnings (99 calls")
    assert len(lines) < 25 and max(map(len, lines)) <= 76


def test_module_names_stay_text_in_a_notebook(x):
    model = nn.Sequential()
    model.add_module("<script>&", plain(3, constant(0)))
    page = diagnose(model, x)._repr_html_()
    assert "<script>" not in page and "&lt;script&gt;&amp;" in page


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("init", [None, constant(0), constant(math.nan)])
def test_plot_draws_each_call(x, init):
    report = diagnose(plain(3, init), x)
    figure = report.plot()
    figure.canvas.draw()
    drawn = figure.axes[0].lines[0].get_ydata()
    plt.close(figure)
    expected = [layer.rms or math.nan for layer in report.layers]
    assert list(drawn) == pytest.approx(expected, nan_ok=True)


def test_importing_and_diagnosing_load_no_heavy_library():
    code = (
        "import sys, torch, initlab;"
        "initlab.diagnose(torch.nn.Linear(2, 2), torch.randn(4, 2));"
        "assert not {'matplotlib', 'sklearn', 'sympy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_positions_flattened_into_the_batch_do_not_count_as_examples(x):
    batch = torch.randn(8, 8) + x.view(32, 8, 8) / 2
    parts = {"embed": nn.Linear(8, 16), "head": nn.Linear(16, 4)}
    whole = Net(lambda m, x: m.head(m.embed(x)), **parts)
    flat = Net(lambda m, x: m.head(m.embed(x).flatten(0, 1)), **parts)
    expected = diagnose(whole, batch).layers[1].variation
    assert diagnose(flat, batch).layers[1].variation == pytest.approx(expected)
