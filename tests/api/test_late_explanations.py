"""A passing `harness.check` explains itself only when asked, and then says what it would have said at once."""

import copy
import gc
import pickle
import weakref

import accelerator
import pytest
import torch
from pydantic import TypeAdapter
from support import randn
from torch.nn import functional as F

import harness
from harness.checks.result import deferral
from harness.inputs.given import MOST_COPIED
from harness.numerics import pieces
from harness.oracle.expectation import Expectation
from harness.results.result import Result
from harness.spec.garbage import no_garbage_collection
from harness.verdict import records


def block(x, w):
    return F.layer_norm(F.gelu(x @ w.T) @ w, [24]).softmax(-1) @ w.T


def sorts_out(x, w):
    """Its steps depend on its values, so it cannot be replayed."""
    return x * w[:1] if x.sum() > -1e9 else x


OPS = {
    "shallow": lambda x, w: F.linear(x, w),
    "elementwise": lambda x, w: F.gelu(x),
    "block": block,
    "data-dependent": sorts_out,
    "with a cast": lambda x, w: (x.float().exp() * w[:1]).to(x.dtype),
    "indices": lambda x, w: x.max(-1),
    "neighbours": lambda x, w: (x.exp(), x.detach().nextafter(torch.zeros_like(x))),
}


def inputs(dtype=torch.bfloat16):
    return randn(20, 24, dtype=dtype), randn(32, 24, dtype=dtype, seed=1) / 4


def at_once(op, *tensors):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deferral, "_MOST_BYTES", 0)
        return harness.check(op, *tensors)


def stored(result):
    return result.model_dump(exclude={"seconds"})


@pytest.fixture
def surveys(monkeypatch):
    """One entry for each time that an output's figures are worked out."""
    gc.collect()
    calls, figures = [], records.figures

    def counted(*args):
        calls.append(None)
        return figures(*args)

    monkeypatch.setattr(records, "figures", counted)
    return calls


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", OPS)
def test_late_fields_are_the_same_and_run_none_of_the_users_code(name, dtype, surveys):
    calls = []

    def op(x, w):
        calls.append(None)
        return OPS[name](x, w)

    tensors = inputs(dtype)
    result = harness.check(op, *tensors)
    assert (result.status, surveys) == ("passed", [])
    calls.clear()
    for tensor in tensors:
        tensor.zero_()
    late = stored(result)
    assert calls == []
    assert late == stored(at_once(op, *inputs(dtype)))


USES = {
    "outputs": lambda result: result.outputs,
    "notes": lambda result: result.notes,
    "str": str,
    "repr": repr,
    "iteration": lambda result: dict(result)["outputs"],
    "vars": lambda result: vars(result)["outputs"],
    "json": lambda result: result.to_json(),
    "pydantic's json": lambda result: result.model_dump_json(),
    "inside a list": lambda result: TypeAdapter(list[Result]).dump_python([result]),
    "pickle": lambda result: pickle.loads(pickle.dumps(result)),
    "copy": copy.copy,
    "deep copy": copy.deepcopy,
    "changed copy": lambda result: result.model_copy(update={"reason": "other"}),
    "other notes": lambda result: result.model_copy(update={"notes": ["other"]}),
    "itself": lambda result: result,
}


@pytest.mark.parametrize("use", USES)
def test_every_use_of_a_result_sees_all_of_it(use, surveys):
    x = inputs()[0]
    want, late = (check(F.gelu, x).model_copy(update={"seconds": 0.0}) for check in (at_once, harness.check))
    assert type(late) is Result
    assert USES[use](late) == USES[use](want)


def test_the_callers_settings_do_not_matter_and_are_kept(surveys):
    result, want = harness.check(block, *inputs()), stored(at_once(block, *inputs()))
    state = torch.get_rng_state()
    torch.set_default_dtype(torch.float16)
    try:
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            late = stored(result)
        assert torch.get_default_dtype() == torch.float16
    finally:
        torch.set_default_dtype(torch.float32)
    assert late == want
    assert torch.equal(torch.get_rng_state(), state)


@accelerator.simulated
def test_late_fields_are_the_same_on_an_accelerator():
    tensors = [tensor.to(accelerator.DEVICE) for tensor in inputs()]
    result = harness.check(F.linear, *tensors)
    assert result.status == "passed"
    assert stored(result) == stored(at_once(F.linear, *tensors))


def test_a_subject_may_reuse_the_memory_of_its_output(surveys):
    buffers = {dtype: torch.empty(20, 24, dtype=dtype) for dtype in (torch.bfloat16, torch.float32, torch.float64)}

    def op(x):
        return torch.exp(x, out=buffers[x.dtype])

    result = harness.check(op, inputs()[0], reference=torch.exp, backward=False)
    for buffer in buffers.values():
        buffer.zero_()
    assert result.outputs[0].max_ulp <= 0.5
    assert result.outputs[0].control.ratio < 1


def case_of(op):
    variants = {"plain": {}, "wide": {"op": lambda x, w: op(x.float(), w.float()).to(x.dtype)}}
    return harness.Case(name="late", op=op, inputs={"x": ["B", 24], "w": [32, 24]}, variants=variants)


@pytest.mark.parametrize("name", ["shallow", "elementwise", "data-dependent", "with a cast"])
def test_a_run_without_reports_explains_later_what_one_with_reports_does_at_once(name, surveys, tmp_path):
    calls = []

    def op(x, w):
        calls.append(None)
        return OPS[name](x, w)

    keys = {"dtype": ["bf16", "fp32"], "device": "cpu", "depth": "quick"}
    results = harness.run(case_of(op), **keys)
    assert ([result.status for result in results], surveys) == (["passed"] * 4, [])
    calls.clear()
    late = list(map(stored, results))
    assert calls == []
    assert late == list(map(stored, harness.run(case_of(op), out=tmp_path, **keys)))


def test_variants_count_the_memory_of_their_reference_once(surveys):
    def taken_by(variants):
        inputs, before = {"x": [256, 256]}, deferral._Claim.taken
        case = harness.Case(name="one", op=F.gelu, inputs=inputs, values="normal", variants=variants)
        results = harness.run(case, dtype="bf16", device="cpu", depth="quick")
        assert (all(results), surveys) == (True, [])
        return deferral._Claim.taken - before

    before = deferral._Claim.taken
    with no_garbage_collection():
        assert taken_by({name: {} for name in "abcd"}) < 3 * taken_by({})
        assert deferral._Claim.taken == before


def test_a_failure_is_explained_at_once(surveys):
    result = harness.check(lambda x: x.exp() * 1.1, inputs()[0], reference=torch.exp)
    assert (result.status, bool(surveys), result.failures[0].control) == ("failed", True, "fails")


def test_an_input_that_is_not_copied_is_explained_at_once(surveys):
    result = harness.check(lambda x: x[:8].exp(), torch.ones(MOST_COPIED + 1), backward=False)
    assert (result.status, bool(surveys)) == ("passed", True)


def test_kept_results_share_one_allowance_of_memory(monkeypatch, surveys):
    monkeypatch.setattr(deferral, "_MOST_BYTES", deferral._Claim.taken + 3 * deferral._PER_SAMPLE)
    x = inputs()[0]
    first = harness.check(F.gelu, x)
    assert surveys == []
    assert (harness.check(F.gelu, x).status, bool(surveys)) == ("passed", True)
    del first
    surveys.clear()
    assert (harness.check(F.gelu, x).status, surveys) == ("passed", [])


@pytest.mark.parametrize("is_read", [False, True])
def test_the_tensors_go_with_the_result_or_once_it_is_read(is_read, monkeypatch, surveys):
    alive, original = weakref.WeakSet(), Expectation.__init__

    def counted(self, *args, **keys):
        alive.add(self)
        original(self, *args, **keys)

    monkeypatch.setattr(Expectation, "__init__", counted)
    gc.disable()
    try:
        result = harness.check(F.gelu, inputs()[0])
        assert len(alive) == 2
        if is_read:
            assert result.outputs
        else:
            del result
        assert len(alive) == 0
    finally:
        gc.enable()


@pytest.fixture
def releasing(monkeypatch):
    """Every sample counts as large, and has several blocks."""
    monkeypatch.setattr(deferral, "_MOST_BYTES_UNRELEASED", 0)
    monkeypatch.setattr(pieces, "_CPU_BLOCK", 128)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", OPS)
def test_a_large_check_says_the_same_after_it_has_freed_its_reference(name, dtype, surveys, releasing):
    test_late_fields_are_the_same_and_run_none_of_the_users_code(name, dtype, surveys)


def test_a_case_keeps_a_large_reference_for_its_other_variants(releasing, monkeypatch):
    released = []
    monkeypatch.setattr(Expectation, "release", released.append)
    results = harness.run(case_of(OPS["shallow"]), dtype="bf16", device="cpu", depth="quick")
    assert ([result.status for result in results], released) == (["passed"] * 2, [])


@pytest.mark.parametrize("name", ["shallow", "elementwise", "block"])
def test_a_large_result_keeps_nothing_in_float64(name, releasing):
    def wide_tensors():
        gc.collect()
        tensors = [one for one in gc.get_objects() if type(one) is torch.Tensor]
        return sum(one.dtype == torch.float64 and one.numel() > 256 for one in tensors)

    before = wide_tensors()
    result = harness.check(OPS[name], *inputs())
    assert (result.status, wide_tensors()) == ("passed", before)


def test_a_large_check_that_fails_on_its_second_sample_is_explained_whole(releasing):
    def op(x):
        out = x.exp()
        out.register_hook(lambda grad: grad * (1.5 if grad.min() >= 0 and grad.dtype != torch.float64 else 1))
        return out

    result = harness.check(op, inputs()[0])
    assert (result.status, result.failures[0].sample["upstream"], result.failures[0].control) == (
        "failed",
        "positive",
        "fails",
    )
    assert stored(result) == stored(at_once(op, inputs()[0]))
