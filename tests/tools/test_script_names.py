"""`repro.py` is valid Python whatever the case calls its arguments."""

import runpy
import sys

import pytest
from support import write

import harness

KERNELS = """
    import torch

    def op(x, **named): return x * sum(named.values()) * 1.01
    def right(x, **named): return x * sum(named.values())

    class Descent(torch.optim.SGD):
        def __init__(self, params, lr, **named):
            super().__init__(params, lr=lr, maximize=named["lambda"])
"""


@pytest.mark.parametrize(
    "keys",
    [
        "op: names.py:op, reference: names.py:right, inputs: {x: [3]}, args: {lambda: 2, __debug__: 1}",
        "op: names.py:op, reference: names.py:right, inputs: {x: [3], from: {shape: [3], keyword: true}}",
        "optimizer: names.py:Descent, reference: {rule: sgd, momentum: 0}, args: {lr: 1, lambda: true}, params: [[3]]",
    ],
    ids=["argument", "input", "optimizer"],
)
def test_a_keyword_as_a_name(tmp_path, monkeypatch, keys):
    write(tmp_path, {"names.py": KERNELS, "c.yaml": f"c: {{{keys}}}"})
    monkeypatch.setattr(sys, "path", list(sys.path))
    harness.run(tmp_path / "c.yaml", dtype="fp32", device="cpu", depth="quick", isolate=False, out=tmp_path / "out")
    with pytest.raises(AssertionError, match=r"got .*, want"):
        runpy.run_path(tmp_path / "out/failures/c-fp32-cpu/repro.py")
    del sys.modules["names"]
