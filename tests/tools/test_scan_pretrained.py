"""A fault in one middle layer of a real model ranks first by own error."""

import runpy

import pytest
import torch
from support import ROOT

import harness

# The smallest inputs that reach every layer, since a CPU without 16-bit arithmetic is slow.
MODELS = {
    "distilgpt2": (4, "transformer.h.3.mlp.c_fc"),
    "resnet50": (32, "resnet.encoder.stages.1.layers.2.layer.1.convolution"),
}


# Where fp16 matmuls are emulated, the language model's head alone takes minutes.
@pytest.mark.parametrize(
    ("name", "dtype"), [("distilgpt2", "bf16"), ("distilgpt2", "fp32"), ("resnet50", "bf16"), ("resnet50", "fp16")]
)
def test_a_planted_fault_ranks_first(name, dtype):
    pytest.importorskip("transformers")
    size, planted = MODELS[name]
    try:
        model, inputs = runpy.run_path(str(ROOT / "examples/models.py"))[name](size)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")

    def narrowed(module, args, output):
        """Five bits fewer than the dtype has, and in fp32 those of TF32."""
        if output.dtype == torch.float64:
            return output
        fraction, power = output.float().frexp()
        steps = {torch.float32: 2**11, torch.float16: 2**6, torch.bfloat16: 2**3}[output.dtype]
        return torch.ldexp((fraction * steps).round() / steps, power).to(output.dtype)

    model.get_submodule(planted).register_forward_hook(narrowed)
    scan = (
        harness.scan(model, **inputs, dtype=dtype) if name == "distilgpt2" else harness.scan(model, inputs, dtype=dtype)
    )
    first, second = sorted(scan.layers, key=lambda layer: -layer.own_error)[:2]
    assert (first.name, first.grade, second.own_error <= 1, scan.unjudged) == (planted, "outside", True, {})
