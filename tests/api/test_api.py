"""`harness.check`, `harness.assert_accurate` and `harness.run`."""

import pickle
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import faults, randn, stored, write

import harness


def rms_norm(x, w, eps):
    return (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps) * w.float()).to(x.dtype)


def rms_norm_reference(x, w, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * w


def test_check_returns_a_result_and_assert_accurate_raises_its_message():
    x, w = randn(16, 130, dtype=torch.bfloat16), randn(130, dtype=torch.bfloat16)
    keys = {"reference": rms_norm_reference, "args": {"eps": 1e-6}}
    result = harness.check(rms_norm, x, w, **keys)
    assert (result.id, result.status, result.comparison) == ("rms_norm[bf16-cpu]", "passed", "precision")
    assert [output.name for output in result.outputs] == ["out", "grad.x", "grad.w"]
    assert pickle.loads(pickle.dumps(result)) == result

    def wrong(x, w, eps):
        return rms_norm(x, w, 0.1)

    with pytest.raises(AssertionError) as caught:
        harness.assert_accurate(wrong, x, w, **keys)
    assert str(caught.value) == str(harness.check(wrong, x, w, **keys))
    assert str(caught.value).startswith("FAILED wrong[bf16-cpu]: ")


def test_assert_accurate_does_not_accept_an_inconclusive_check():
    with pytest.raises(AssertionError, match="INCONCLUSIVE"):
        harness.assert_accurate(torch.exp, randn(16), tolerance={"atol": 1e9})


def test_any_kind_of_argument_may_be_passed():
    x, w = randn(4, 6), randn(6)
    harness.assert_accurate(F.layer_norm, x, (6,), args={"weight": w, "eps": 1e-3})
    harness.assert_accurate(torch.einsum, "bd,d->b", x, w)
    assert len(harness.assert_accurate(torch.cat, [x, 2 * x], 1, tolerance="exact").outputs) == 3
    assert len(harness.assert_accurate(torch.nn.Linear(6, 3), x).outputs) == 4
    harness.assert_accurate(torch.Tensor.mul_, x, w, mutates=0)


def test_the_callers_strides_reach_the_subject():
    def ignores_strides(x):
        return x.as_strided(x.shape, (x.shape[1], 1)) * 2

    keys = {"reference": lambda x: 2 * x, "backward": False}
    assert harness.check(ignores_strides, randn(4, 6), **keys).status == "passed"
    assert faults(harness.check(ignores_strides, randn(6, 4).t(), **keys)) == {("out", "accuracy")}


def global_state():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        random.getstate(),
        torch.get_num_threads(),
        torch.get_default_dtype(),
        torch.backends.mkldnn.enabled,
        torch.is_grad_enabled(),
    )


def test_the_caller_is_left_as_it_was():
    def unruly(x):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        torch.set_num_threads(3)
        torch.backends.mkldnn.enabled = False
        x.data.zero_()
        return x * 2

    x = randn(16).requires_grad_()
    copy = x.detach().clone()
    with torch.no_grad():
        before = global_state()
        assert harness.check(unruly, x, reference=lambda x: 2 * x).status == "failed"
        assert harness.run(harness.Case(name="c", op=unruly, inputs={"x": [3]}), device="cpu", depth="quick")
        assert global_state() == before
    assert torch.equal(x, copy)
    assert x.grad is None


def test_gradients_are_checked_under_inference_mode():
    with torch.inference_mode():
        assert len(harness.assert_accurate(torch.tanh, randn(16)).outputs) == 2


def test_bad_arguments_raise_a_case_error():
    with pytest.raises(harness.CaseError, match="at least one tensor"):
        harness.check(abs, 1.0)
    with pytest.raises(harness.CaseError, match="did you mean 'low'"):
        harness.check(torch.abs, randn(3), intermediates="lwo")
    with pytest.raises(harness.CaseError, match="did you mean 'quick'"):
        harness.run(harness.Case(name="c", op=abs, inputs={"x": [3]}), depth="quik")


def test_files_of_one_name_in_two_folders_do_not_collide(tmp_path):
    for name, factor in (("a", 2), ("b", 3)):
        files = {
            "helpers.py": f"FACTOR = {factor}",
            "kernels.py": "import helpers\ndef op(x): return x * helpers.FACTOR",
            "c.yaml": f"{name}: {{op: kernels.py:op, examples: [{{inputs: {{x: 1}}, expect: {factor}}}]}}",
        }
        write(tmp_path / name, files)
    results = harness.run(tmp_path, dtype="fp32", device="cpu", isolate=False, out=tmp_path / "out")
    assert [(result.case, result.status) for result in results] == [("a", "passed"), ("b", "passed")]
    assert stored(tmp_path, "out")["complete"] is True
