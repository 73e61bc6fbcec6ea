"""Faults that no single plain call shows."""

import runpy
import sys
from pathlib import Path

import kernels_with_state as kernels
import pytest
import torch
import torch.nn.functional as F
from support import randn, run_one, write

import harness
from harness.checks.cases import run_case
from harness.checks.op.probes import between_calls
from harness.checks.op.probes.calls.trial import Trial
from harness.plan.execution import Execution, Recorded
from harness.plan.planning import plan
from harness.results.recording import LATEST_PROTOCOL
from harness.results.run import Environment
from harness.spec.load import load
from harness.spec.option_text import parse_options
from harness.subjects.overlap import overlap
from harness.tools.repro import stored
from harness.tools.repro.capture import _capture

X, W = randn(12, 9), randn(9, seed=1)
TAKES_W = {"scale", "any_product"}

# The op, its reference and `how`; then the failure's kind, probe and output.
FAULTS = [
    ("cached_by_version", "scale", None, "state", "same_storage", "out"),
    ("cached_by_shape", "scale", None, "state", "ignored_values", "out"),
    ("address_kept_by_values", "scale", None, "state", "new_address", "out"),
    ("ramp_stretched", "ramp", None, "state", "other_shape", "out"),
    ("product", "any_product", "shared workspace", "state", "two_forwards", "grad.w"),
    ("product", "any_product", "stack", "state", "two_forwards", None),
    ("product", "any_product", "reuses what it saved", "state", "second_backward", "grad.w"),
    ("product", "any_product", "saves a blank", "state", "checkpoint", "grad.w"),
    ("product", "any_product", "kept output", "alias", "overwritten_result", "out"),
    ("product", "any_product", "kept gradient", "alias", "overwritten_result", "grad.w"),
    ("product", "any_product", "by-product", "partial_gradient", "one_input", "grad.w"),
    ("product", "any_product", "needs both", "partial_gradient", "one_input", None),
    ("fused_pair", "pair", "returns early", "partial_gradient", "one_output", "grad.x"),
    ("returns_its_input", "copies", None, "alias", "alias_of_input", "out.0"),
    ("returns_one_twice", "copies", None, "alias", "alias_of_output", "out.1"),
    ("with_kept_ones", "with_ones", None, "alias", "kept_buffer", "out.1"),
    ("dropout", "dropout_ref", "python", "state", "checkpoint", "grad.x"),
]
CORRECT = [
    ("cached_by_values", "scale", None),
    ("ramp_grown", "ramp", None),
    ("product", "any_product", "plain"),
    ("product", "any_product", "reuses it openly"),
    ("product", "any_product", "says it needs both"),
    ("fused_pair", "pair", "plain"),
    ("interleaves", "copies", None),
    ("returns_its_input", "views", None),
    ("copies", "views", None),
]


@pytest.fixture(autouse=True)
def nothing_kept():
    kernels.KEPT.clear()


def checked(op, reference, how, x=X, w=W, **keys):
    inputs = (x, w) if reference in TAKES_W else (x,)
    args = {} if how is None else {"seeded_by" if op == "dropout" else "how": how}
    return harness.check(getattr(kernels, op), *inputs, reference=getattr(kernels, reference), args=args, **keys)


def cause(result):
    assert result.status == "failed", str(result)
    return result.kind, result.failures[0].probe, result.failures[0].output


def planned(folder, op, reference, how=None, kind="op"):
    file = Path(kernels.__file__)
    inputs = "{x: [B, D], w: [D]}" if reference in TAKES_W else "{x: [B, D]}"
    args = "{}" if how is None else f"{{{'seeded_by' if op == 'dropout' else 'how'}: {how}}}"
    keys = f"{kind}: 'k.py:{op}', reference: 'k.py:{reference}', inputs: {inputs}, args: {args}"
    write(folder, {"k.py": file.read_text(), "c.yaml": f"c: {{{keys}, values: normal, layouts: contiguous}}"})
    (case,) = load([folder / "c.yaml"], 2**30)
    return plan(case, parse_options(dtype="fp32", device="cpu", depth="quick"))[0]


def saved(check, result, folder):
    files = _capture(check, result, folder, parse_options())
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def run_script(folder, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "k", raising=False)
    threads = torch.get_num_threads()
    try:
        runpy.run_path(str(folder / "repro.py"))
    finally:
        sys.modules.pop("k", None)
        torch.set_num_threads(threads)


@pytest.mark.parametrize(("op", "reference", "how", "kind", "probe", "output"), FAULTS)
def test_check_names_the_mechanism(op, reference, how, kind, probe, output):
    assert cause(checked(op, reference, how)) == (kind, probe, output)


@pytest.mark.parametrize(("op", "reference", "how", "kind", "probe", "output"), FAULTS)
def test_a_trial_that_waits_for_the_end_names_it_too(op, reference, how, kind, probe, output, monkeypatch):
    monkeypatch.setattr(between_calls, "_MOST_AT_ONCE", 0)
    assert cause(checked(op, reference, how)) == (kind, probe, output)


@pytest.mark.parametrize(("op", "reference", "how"), CORRECT)
def test_the_twin_passes(op, reference, how):
    result = checked(op, reference, how)
    assert result.status == "passed", str(result)


@pytest.mark.parametrize(
    ("op", "reference", "how", "kind", "probe", "output"),
    [*FAULTS, ("ramp_stretched_when_long", "ramp", None, "state", "earlier_shapes", "out")],
)
def test_a_case_fails_and_its_script_shows_why(tmp_path, monkeypatch, op, reference, how, kind, probe, output):
    check = planned(tmp_path, op, reference, how)
    result = run_case(check, Execution())
    assert cause(result) == (kind, probe, output)
    folder = saved(check, result, tmp_path / "saved")
    with pytest.raises(RuntimeError if output is None else AssertionError):
        run_script(folder, monkeypatch)

    # The same script passes once the kernel is mended.
    mended = "lambda x, seeded_by: _Dropout.apply(x, 'torch')" if op == "dropout" else reference
    with (tmp_path / "k.py").open("a") as file:
        file.write(f"\n{op} = {mended}\n")
    run_script(folder, monkeypatch)


def test_a_failure_replays_and_verifies(tmp_path):
    check = planned(tmp_path, "product", "any_product", "shared workspace")
    result = run_case(check, Execution(record_to=tmp_path / "log"))
    recorded = Recorded(tmp_path / "log", LATEST_PROTOCOL, Environment(), result)
    assert run_case(check, Execution(recorded=recorded)).failures == result.failures
    replayed = stored.rerun(check, Execution(), saved(check, result, tmp_path / "saved"))
    assert cause(replayed) == cause(result) == ("state", "two_forwards", "grad.w")


def test_the_sentence_names_the_stale_input():
    reason = checked("cached_by_version", "scale", None).reason
    assert reason.startswith("out is wrong after new values were written to the memory of w: the subject keeps")


def test_offsets_get_new_values_too():
    offsets = torch.tensor([0, 2, 3, 12])
    result = harness.check(kernels.offsets_cached_by_identity, X, offsets, reference=kernels.offsets_ref)
    assert cause(result) == ("state", "same_storage", "out")
    assert harness.check(kernels.offsets_ref, X, offsets).status == "passed"


def test_one_module_meets_both_shapes(tmp_path):
    result = run_case(planned(tmp_path, "RampStretched", "Ramp", kind="module"), Execution())
    assert cause(result) == ("state", "other_shape", "out")


def test_a_large_sample_is_tried_on_whole_tiles_of_its_rows():
    lengths, x, w = [], randn(1024, 160), randn(160)

    def product(x, w):
        lengths.append(len(x))
        return kernels.product(x, w, "reuses what it saved")

    result = harness.check(product, x, w, reference=kernels.scale)
    assert cause(result) == ("state", "second_backward", "grad.w")
    assert lengths.count(1024) < lengths.count(256)
    assert set(lengths) == {1024, 256, 512}


def test_a_few_large_matrices_are_tried_two_at_a_time():
    # The table has a row for each token, so only the batch can be shortened.
    lengths, table = [], randn(256, 1)

    def product(x, w):
        lengths.append(len(x))
        return kernels.product(x + table, w, "reuses what it saved")

    result = harness.check(product, randn(8, 256, 160), randn(160), reference=lambda x, w: (x + table) * w)
    assert cause(result) == ("state", "second_backward", "grad.w")
    assert min(lengths) == 2


@pytest.mark.parametrize(
    ("shape", "limit", "fewest"),
    [
        pytest.param((3, 100, 160), "14MiB", 1, id="one batch entry"),
        pytest.param((64, 1024), "16MiB", 16, id="a tile that is more than the judged rows"),
        pytest.param((2048, 40), "6MiB", 128, id="fewer tiles than a small sample has"),
    ],
)
@pytest.mark.parametrize(("how", "status"), [("reuses what it saved", "failed"), ("plain", "passed")])
def test_a_sample_that_is_judged_by_rows_is_tried_on_those_that_fit(shape, limit, fewest, how, status):
    # The table has all dimensions but the first, so only that can be cut.
    lengths, table = [], randn(*shape[1:], seed=2)

    def product(x, w):
        lengths.append(len(x))
        return kernels.product(x + table, w, how)

    inputs = randn(*shape), randn(shape[-1], seed=1)
    result = harness.check(product, *inputs, reference=lambda x, w: (x + table) * w, max_memory=limit)
    assert (result.status, min(lengths)) == (status, fewest), result
    assert any("the subject ran at full size" in note for note in result.notes)
    if status == "failed":
        assert cause(result) == ("state", "second_backward", "grad.w")


def test_a_tile_of_tokens_that_does_not_fit_is_not_tried():
    lengths = []

    def softmax(x):
        lengths.append(len(x))
        return x.softmax(-1)

    result = harness.check(softmax, randn(256, 2000), reference=lambda x: x.softmax(-1), max_memory="40MiB")
    assert (result.status, set(lengths)) == ("passed", {256})
    assert "a sample is too large to try what the subject keeps between calls" in result.notes


def test_a_subject_that_refuses_fewer_rows_gets_them_all():
    def product(x, w):
        assert len(x) == 1024
        return kernels.product(x, w, "by-product")

    result = harness.check(product, randn(1024, 160), randn(160), reference=kernels.scale)
    assert cause(result) == ("partial_gradient", "one_input", "grad.w")


def test_weights_that_were_packed_beforehand_are_only_noted():
    packed = W.clone()
    result = harness.check(lambda x, w: x * packed, X, W, reference=kernels.scale, backward=False)
    assert result.status == "passed"
    assert "the subject does not use w, so it must have its own copy of that" in result.notes


def test_scratch_may_hold_a_result_and_spoil_a_second_backward():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return ctx.saved_tensors[0].data.mul_(2 * grad)

    assert harness.check(Square.apply, X, reference=torch.square, scratch=0).status == "passed"
    assert harness.check(torch.relu_, X, reference=torch.relu, scratch=0).status == "passed"
    assert harness.check(torch.relu_, X, reference=torch.relu, mutates=0).status == "passed"


def test_another_order_of_additions_in_each_call_passes():
    order = torch.Generator().manual_seed(0)

    def total(x, w):
        return (x * w)[torch.randperm(len(x), generator=order)].sum(0)

    assert harness.check(total, X, W, reference=lambda x, w: (x * w).sum(0)).status == "passed"


@pytest.mark.parametrize(
    "module", [torch.nn.BatchNorm1d(9), torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(9, 4))]
)
def test_a_module_may_update_its_buffers(module):
    result = harness.check(module, X)
    assert result.status == "passed", str(result)


def test_torchs_dropout_is_no_fault():
    assert not harness.check(F.dropout, X).failures
    assert not checked("dropout", "dropout_ref", "torch").failures


def test_compiled_code_is_not_compiled_again():
    graphs = []
    op = torch.compile(kernels.scale, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    assert harness.check(op, randn(16, 9), W, reference=kernels.scale).status == "passed"
    assert len(graphs) == 1


def test_overlap_is_exact():
    memory = torch.zeros(4, 6)
    assert not overlap(memory[:, :3], memory[:, 3:])
    assert not overlap(memory[:2], memory[2:])
    assert not overlap(memory[:0], memory)
    assert overlap(memory[:, :4], memory[:, 3:])
    assert overlap(memory[:, 1], memory.view(torch.int16)[2, 3:4])


def test_a_cache_by_shape_is_named_after_other_values_have_failed():
    keys = {"reference": kernels.scale, "inputs": {"x": ["B", 5], "w": [5]}, "layouts": "contiguous"}
    assert cause(run_one(op=kernels.cached_by_shape, **keys)) == ("state", "ignored_values", "out")


def test_a_cast_may_return_its_input():
    keys = {"reference": lambda x: x.clone(), "outputs": {"out": {"dtype": "fp32"}}}
    assert harness.check(lambda x: x.float(), X, **keys).status == "passed"


def test_a_causal_kernel_need_not_read_its_mask():
    def causal(x, mask):
        return x.masked_fill(torch.ones(mask.shape).triu(1).bool(), -torch.inf).softmax(-1)

    mask = torch.full((12, 9), -torch.inf).triu(1)
    result = harness.check(causal, X, mask, reference=lambda x, mask: (x + mask).softmax(-1), backward=False)
    assert result.status == "passed", str(result)


@pytest.mark.parametrize(("drops_state", "probes"), [(False, []), (True, ["one_output"])])
def test_a_gradient_in_fp32_may_add_up_only_as_well_as_a_kernel_in_16_bits_rounds(drops_state, probes, monkeypatch):
    def reference(x, state):
        hidden = (x.float() * state).tanh()
        return hidden.to(x.dtype), hidden * state

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, state):
            ctx.save_for_backward(x, state)
            return reference(x, state)

        @staticmethod
        def backward(ctx, of_out, of_state):
            x, state = ctx.saved_tensors
            of_state = of_state * bool(of_out.any() or not drops_state)
            hidden = (x.float() * state).tanh()
            inner = ((of_out + of_state * state) * (1 - hidden.square())).to(x.dtype).float()
            return (inner * state).to(x.dtype), inner * x + of_state * hidden

    asked, expectation = [], Trial.expectation
    monkeypatch.setattr(Trial, "expectation", lambda *args: asked.append(args) or expectation(*args))
    inputs = randn(64, 48, dtype=torch.bfloat16), randn(64, 48, seed=1)
    result = harness.check(lambda x, state: Kernel.apply(x, state), *inputs, reference=reference)
    assert ([failure.probe for failure in result.failures], bool(asked)) == (probes, drops_state), result
    assert result.status == ("failed" if drops_state else "passed")


@pytest.mark.parametrize("penalty", [torch.abs, F.relu], ids=["abs", "relu"])
def test_an_output_that_is_only_rounding_need_not_change_with_an_input(penalty):
    def log_probabilities(logits, labels):
        return logits.float().log_softmax(-1).gather(-1, labels[:, None])[:, 0]

    def drift(logits, labels, old, weights):
        return (penalty((log_probabilities(logits, labels) - old).exp() - 1) * weights).mean()

    logits, labels = randn(64, 50), torch.arange(64) % 50
    result = harness.check(drift, logits, labels, log_probabilities(logits, labels), randn(64, seed=1), backward=False)
    assert (result.status, result.failures) == ("inconclusive", [])
