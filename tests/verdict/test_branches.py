"""A wrong scale inside a block fails, also where the residual hides it in every single element."""

import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import command, faults, invoke, randn, write

import harness

TOKENS, WIDTH = 96, 64


def block(x, wq, wk, wv, *, scale=1.0, size=1.0):
    q, k, v = (F.linear(x, weight) / WIDTH**0.5 for weight in (wq, wk, wv))
    weights = (q @ k.T * (0.3 * scale / WIDTH**0.5)).softmax(-1)
    return x + size * (weights @ v)


def in_fp32(*inputs, **keys):
    return block(*(tensor.float() for tensor in inputs), **keys).to(inputs[0].dtype)


def check(op, *, seed=0, size=1.0, dtype=torch.bfloat16):
    inputs = [randn(rows, WIDTH, dtype=dtype, seed=4 * seed + at) for at, rows in enumerate((TOKENS, *[WIDTH] * 3))]
    return harness.check(partial(op, size=size), *inputs, reference=partial(block, size=size), backward=False)


@pytest.mark.parametrize("size", [1.0, 0.5])
@pytest.mark.parametrize(("scale", "words"), [(1.1, "% too large"), (0.9, "% too small")])
def test_an_attention_scale_that_is_a_tenth_off_fails_and_is_named(scale, words, size):
    """At half the size, the error is too small for the other statistics."""
    result = check(partial(in_fp32, scale=scale), size=size)
    assert faults(result) == {("out", "accuracy")}
    (failure,) = result.failures
    assert failure.pooled == "branch"
    assert "the reference's matmul 4 of 5, in block, at test_branches.py:18, were " in failure.detail
    assert words in failure.detail
    assert float(failure.detail.partition(" were ")[2].partition("%")[0]) == pytest.approx(10, abs=1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [1, 0.1, 0.01, 0.001])
@pytest.mark.parametrize("op", [block, in_fp32])
def test_a_correct_block_passes_though_rounding_drops_a_small_branch(op, size, dtype):
    assert check(op, size=size, dtype=dtype, seed=1).status == "passed"


def test_a_scale_that_was_only_rounded_to_16_bits_passes():
    assert check(partial(in_fp32, scale=1 + 2**-8)).status == "passed"


def test_the_script_of_such_a_failure_fails_until_it_is_mended(tmp_path, monkeypatch):
    kernels = """
        def block(x, wq, wk, wv, scale=0.04):
            q, k, v = (x @ weight / 8 for weight in (wq, wk, wv))
            return x + (q @ k.T * scale).softmax(-1) @ v

        def kernel(*inputs):
            return block(*inputs, scale=SCALE)
    """
    case = """
        c:
          op: branch_kernels.py:kernel
          reference: branch_kernels.py:block
          inputs: {x: [96, 64], wq: [64, 64], wk: [64, 64], wv: [64, 64]}
          values: normal
          layouts: contiguous
          backward: false
    """
    monkeypatch.chdir(write(tmp_path, {"branch_kernels.py": kernels.replace("SCALE", "0.044"), "c.yaml": case}))
    assert invoke("run", "c.yaml", "--dtype", "bf16", "--device", "cpu", "--out", "out").exit_code == 1
    script = tmp_path / "out/failures/c-bf16-cpu/repro.py"
    assert "the matmuls are too large by" in command(tmp_path, sys.executable, script).stderr
    write(tmp_path, {"branch_kernels.py": kernels.replace("SCALE", "0.04")})
    assert command(tmp_path, sys.executable, script).returncode == 0
