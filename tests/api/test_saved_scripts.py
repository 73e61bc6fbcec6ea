"""The script of a saved failure shows the fault, whatever the op takes and returns."""

import runpy
import sys

import pytest
import torch
from support import invoke, write

KERNELS = """
    import torch
    import torch.nn.functional as F
    from types import SimpleNamespace

    def with_lse(x): return x.softmax(-1) * 1.01, x.logsumexp(-1)
    def softmax(x): return x.softmax(-1)
    def with_cache(x, gain=1.01): return {"y": x.exp(), "cache": SimpleNamespace(layers=[{"keys": x * gain}])}
    def cache(x): return with_cache(x, 1)
    def widened(x): return x.double()
    def doubled(x): return x.float() * 2
    def loss(x, target, weight): return F.cross_entropy(x * 1.01, target, weight)
"""
CLASSES = "target: {shape: [8], integers: [0, 5]}, weight: {shape: [5], range: [1, 2]}"


@pytest.mark.parametrize(
    "case",
    [
        "op: k.py:with_lse, reference: k.py:softmax, inputs: {x: [4, 33]}",
        "op: k.py:with_cache, reference: k.py:cache, inputs: {x: [33]}",
        "op: torch.conj, reference: torch.clone, inputs: {z: {shape: [33], dtype: complex64}}",
        "op: k.py:doubled, reference: k.py:widened, inputs: {x: {shape: [8], dtype: e4m3fnuz}}, backward: false",
        f"op: k.py:loss, reference: F.cross_entropy, inputs: {{x: [8, 5], {CLASSES}}}",
    ],
)
def test_the_script_fails_on_the_wrong_value(case, tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"k.py": KERNELS, "c.yaml": f"c: {{{case}, dtypes: fp32, devices: cpu}}"}))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    assert invoke("run", "c.yaml", "--depth", "quick", "--no-isolate").exit_code == 1
    (script,) = tmp_path.rglob("repro.py")
    with pytest.raises(AssertionError, match=r"got .* want"):
        runpy.run_path(str(script))
    sys.modules.pop("k", None)
