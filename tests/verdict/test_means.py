"""Errors that only show on average."""

import math
import sys

import pytest
import torch
from support import command, faults, run_one, write

import harness


def in_blocks(accumulator):
    def total(x):
        parts = [block.float().sum(0).to(x.dtype) for block in x.split(16 * -(-len(x) // 512))]
        return sum((part.to(accumulator or x.dtype) for part in parts), 0).to(x.dtype)

    return total


@pytest.mark.parametrize("seed", range(3))
def test_a_constant_that_is_two_millionths_off_leans(seed):
    keys = {"reference": lambda x: (1 + x.exp()).log(), "inputs": {"x": ["N"]}, "backward": False, "seed": seed}
    right, short = (run_one(op=lambda x, c=c: (1 + x.exp()).log2() * c, **keys) for c in (math.log(2), 0.6931485))
    assert right.status == "passed"
    assert ([failure.pooled for failure in short.failures], short.outputs[0].ratio < 1) == (["lean"], True)
    assert "too large in magnitude" in short.reason


@pytest.mark.parametrize("seed", range(3))
def test_partial_sums_may_round_once_and_not_again_and_again(seed):
    keys = {"reference": lambda x: x.sum(0), "inputs": {"x": ["B", 7]}, "intermediates": "low", "backward": False}
    keys |= {"depth": "standard", "layouts": "contiguous", "seed": seed}
    assert run_one("fp16", op=in_blocks(torch.float32), **keys).status == "passed"
    assert faults(run_one("fp16", op=in_blocks(None), **keys)) == {("out", "accuracy")}


def test_the_script_of_such_a_failure_fails_until_it_is_mended(tmp_path):
    source = "def op(x): return (1 + x.exp()).log2() * {}\ndef right(x): return (1 + x.exp()).log()"
    case = "c: {op: k.py:op, reference: k.py:right, inputs: {x: [N]}, backward: false, dtypes: fp32}"
    write(tmp_path, {"k.py": source.format(0.6931485), "c.yaml": case})
    harness.run(tmp_path, device="cpu", isolate=False, out=tmp_path / "out")
    script = tmp_path / "out/failures/c-fp32-cpu/repro.py"
    assert "of the bound" in command(tmp_path, sys.executable, script).stderr
    write(tmp_path, {"k.py": source.format(math.log(2))})
    assert command(tmp_path, sys.executable, script).returncode == 0
