"""A quick part of the examples for torchao and Hugging Face, and those libraries' own objects in `harness.check`."""

import importlib

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, faults, randn

import harness
from harness.spec.load import load
from harness.spec.options import Options

EXAMPLES = ROOT / "examples"


@pytest.fixture(autouse=True)
def builders(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def run(file, name, dtype, **changes):
    (case,) = (case for case in load([EXAMPLES / file], Options.max_memory) if case.name == name)
    return harness.run(case.model_copy(update=changes), dtype=dtype, device="cpu", depth="quick", isolate=False)


@pytest.mark.parametrize("name", ["int4_weights_in_groups", "fp8_weights", "int8_activations_by_int8_weights"])
def test_torchaos_layers_pass(name):
    pytest.importorskip("torchao")
    assert [result.status for result in run("torchao.yaml", name, "bf16")] == ["passed"]


def test_the_overflow_of_torchaos_int8_layer_is_found():
    pytest.importorskip("torchao")
    (result,) = run("torchao.yaml", "int8_weights", "fp16", values=("normal", "offset"))
    assert (result.status, ("out", "nonfinite") in faults(result)) == ("known", True)


def test_a_layer_that_quantises_its_activations_can_still_fail():
    pytest.importorskip("torchao")
    weight = importlib.import_module("quantised_layers").linear("int8_by_int8", 128, 48, torch.float32).weight

    def check(gain):
        return harness.check(lambda x, w: F.linear(x, w) * gain, randn(16, 128), weight, reference=F.linear).status

    assert [check(1), check(1.02)] == ["passed", "failed"]


def test_hugging_faces_attention_implementations_pass():
    pytest.importorskip("transformers")
    results = run("transformers.yaml", "llama", "fp32", sweep={"T": [7]})
    assert [(result.variant, result.status) for result in results] == [("eager", "passed"), ("sdpa", "passed")]
    assert any(output.name.endswith(".layers.0.keys") for output in results[1].outputs)


def test_a_decoding_step_is_judged_with_its_cache_and_leaves_that_alone():
    pytest.importorskip("transformers")
    build = importlib.import_module("small_transformers")
    reference = build.eager("mistral", num_key_value_heads=2, head_dim=8, sliding_window=16).eval()
    with torch.no_grad():
        cache = reference(torch.arange(6)[None]).past_key_values

    def check(**config):
        model = build.sdpa("mistral", num_key_value_heads=2, head_dim=8, sliding_window=16, **config).eval()
        args = {"inputs_embeds": randn(1, 1, 32), "past_key_values": cache}
        return harness.check(model, args=args, reference=reference, backward=False)

    assert check().status == "passed"
    assert any(name.endswith(".layers.0.keys") for name, _ in faults(check(rms_norm_eps=1e-2)))
    assert cache.get_seq_length() == 6
