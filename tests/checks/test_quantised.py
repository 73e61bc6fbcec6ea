"""Packed, block-scaled and integer inputs and outputs."""

import runpy
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import faults, invoke, output, randn, run_one, statuses

import harness

FOLDER = Path(__file__).parent / "quantised"
kernels = SimpleNamespace(**runpy.run_path(str(FOLDER / "quantisers.py")))
MXFP8, NVFP4, FP4 = {"dtype": "mxfp8"}, {"dtype": "nvfp4"}, {"dtype": "e2m1"}
BY_ROW, TILES = {"dtype": "int8", "block": -1}, {"dtype": "e4m3fnuz", "block": [4, 16]}


def quantiser(op, stored, fault=None, shape=(9, 64), **keys):
    keys = {"values": ["normal", "wide", "zeros", "sparse", "extreme", "nonfinite"], "layouts": "contiguous"} | keys
    op = partial(op, fault=fault)
    return run_one("bf16", op=op, reference=torch.clone, inputs={"x": list(shape)}, outputs={"out": stored}, **keys)


@pytest.mark.parametrize(
    ("op", "stored", "recipe"),
    [
        (kernels.to_mxfp8, MXFP8, None),
        (kernels.to_mxfp8, MXFP8, "ocp"),
        (kernels.to_nvfp4, NVFP4, None),
        (kernels.to_fp4, FP4, None),
        (kernels.to_int8, BY_ROW, None),
        (kernels.to_int8, BY_ROW, "in_16_bits"),
        (kernels.to_fp8_tiles, TILES, None),
    ],
)
def test_a_correct_quantiser_passes(op, stored, recipe):
    result = quantiser(op, stored, recipe)
    assert result.status == "passed", result


@pytest.mark.parametrize(
    ("op", "stored", "fault", "found", "cause"),
    [
        (kernels.to_mxfp8, MXFP8, "nearest", ("out.scales", "accuracy"), "largest values saturate"),
        (kernels.to_mxfp8, MXFP8, "no_abs", ("out.scales", "accuracy"), "largest values saturate"),
        (kernels.to_mxfp8, MXFP8, "doubled", ("out.scales", "accuracy"), "too large"),
        (kernels.to_mxfp8, MXFP8, "transposed", ("out.scales", "shape"), "[2, 9], not [9, 2]"),
        (kernels.to_nvfp4, NVFP4, "swapped", ("out", "accuracy"), "halves of each byte are swapped"),
        (kernels.to_nvfp4, NVFP4, "unrounded_scale", ("out", "accuracy"), "not the nearest e2m1 values"),
        (kernels.to_fp4, FP4, "truncated", ("out", "accuracy"), "cut towards zero"),
        (kernels.to_int8, BY_ROW, "truncated", ("out", "accuracy"), "cut towards zero"),
        (kernels.to_int8, BY_ROW, "wraps", ("out", "accuracy"), "wrap around"),
        (kernels.to_fp8_tiles, TILES, "no_floor", ("out", "nonfinite"), "a block of zeros"),
    ],
)
def test_a_faulty_quantiser_fails_for_its_cause(op, stored, fault, found, cause):
    result = quantiser(
        op, stored, fault, shape=(9, 512) if fault == "no_floor" else (9, 64), values=["normal", "sparse"]
    )
    assert (result.status, faults(result)) == ("failed", {found})
    assert cause in result.reason


def test_a_fault_in_a_large_output_is_found_where_it_is():
    def op(x):
        elements, scales = kernels.to_mxfp8(x)
        elements.view(torch.uint8)[1, 200, 70] ^= 1
        scales[1, 255, 3] = 255
        return elements, scales

    result = harness.check(op, randn(2, 256, 256), reference=torch.clone, outputs={"out": MXFP8})
    assert {one.output: one.index for one in result.failures} == {"out": [1, 200, 70], "out.scales": [1, 255, 3]}


def test_a_stated_promise_forbids_dividing_in_16_bits():
    result = quantiser(kernels.to_int8, BY_ROW, "in_16_bits", intermediates="fp32")
    assert faults(result) == {("out", "accuracy")}


def test_stochastic_rounding_must_be_random():
    check = partial(quantiser, kernels.to_int8, BY_ROW, shape=(16, 128), values="normal", rounding="stochastic")
    assert check("stochastic").status == "passed"
    assert faults(check(None)) == faults(check("truncated")) == {("out", "bias")}


def test_a_scale_that_a_search_has_found_passes_and_comes_nearer_the_best():
    def searched(x):
        scales = x.abs().amax(-1, keepdim=True) / 7 * torch.linspace(0.6, 1, 41).view(-1, 1, 1)
        errors = ((x / scales).round().clamp(-8, 7) * scales - x).square().sum(-1, keepdim=True)
        best = scales.gather(0, errors.argmin(0, keepdim=True))[0]
        return (x / best).round().clamp(-8, 7).to(torch.int8), best

    stored = {"out": {"dtype": "int4", "block": -1}}
    result = harness.check(searched, randn(8, 512), reference=torch.clone, outputs=stored)
    assert result.status == "passed"
    assert output(result, "out").best_sqnr - output(result, "out").sqnr < 0.05


def test_sqnr_is_that_of_the_dequantised_values_and_shows_what_a_recipe_costs():
    x = randn(64, 256)
    found = {}
    for recipe in (None, "ocp"):
        op = partial(kernels.to_mxfp8, fault=recipe)
        result = harness.check(op, x, reference=torch.clone, outputs={"out": MXFP8})
        elements, scales = op(x)
        values = elements.double() * (scales.double() - 127).exp2().repeat_interleave(32, -1)
        found[recipe] = output(result, "out")
        assert found[recipe].sqnr == pytest.approx(10 * (x.square().sum() / (values - x).square().sum()).log10())
        assert f"{found[recipe].sqnr:.1f} dB in out" in str(result)
    assert found["ocp"].sqnr + 0.5 < found[None].sqnr <= found[None].best_sqnr == found["ocp"].best_sqnr


@pytest.mark.parametrize("name", ["e4m3fnuz", "e5m2fnuz"])
def test_a_plain_fp8_output_has_its_sqnr(name):
    dtype = getattr(torch, f"float8_{name}")
    keys = {"reference": torch.clone, "inputs": {"x": [130]}, "outputs": {"out": {"dtype": name}}, "backward": False}
    right = run_one(op=lambda x: x.to(dtype), **keys)
    wrong = run_one(op=lambda x: (x * 1.2).to(dtype), **keys)
    assert (right.status, faults(wrong)) == ("passed", {("out", "accuracy")})
    assert output(wrong, "out").sqnr < output(right, "out").sqnr == output(right, "out").best_sqnr


def test_a_pair_may_stand_side_by_side_with_other_results():
    def reference(x, residual):
        return F.silu(x + residual), x + residual

    def op(x, residual, gain=1.0):
        return *kernels.to_mxfp8(gain * F.silu(x.float() + residual)), x + residual

    tensors = randn(8, 64, dtype=torch.bfloat16), randn(8, 64, dtype=torch.bfloat16, seed=1)
    keys = {"reference": reference, "outputs": {"q": MXFP8, "total": {}}}
    assert harness.check(op, *tensors, **keys).status == "passed"
    assert ("q", "accuracy") in faults(harness.check(partial(op, gain=1.03), *tensors, **keys))


def test_a_matmul_with_int4_weights_meets_their_lowest_value():
    keys = {"reference": F.linear, "inputs": {"x": [5, 64], "w": {"shape": [9, 64], "dtype": "int4", "block": 32}}}
    assert run_one("bf16", op=kernels.int4_linear, backward=False, **keys).status == "passed"
    wrong = run_one("bf16", op=partial(kernels.int4_linear, fault="symmetric"), backward=False, **keys)
    assert faults(wrong) == {("out", "accuracy")}


def test_elements_scales_and_zero_points_may_be_inputs_of_their_own():
    inputs = {"w": {"shape": [3, 8], "dtype": "uint4"}, "scale": {"shape": [3, 1], "dtype": "e8m0"}}
    keys = {"reference": lambda w, scale: (w - 8) * scale, "inputs": inputs, "values": ["normal", "zeros"]}
    assert run_one(op=lambda w, scale: (kernels.halves(w) - 8) * scale.float(), **keys).status == "passed"
    wrong = run_one(op=lambda w, scale: (kernels.halves(w) - 7) * scale.float(), **keys)
    assert faults(wrong) == {("out", "accuracy")}


def test_check_takes_fp4_and_e8m0_tensors():
    data, scales = kernels.to_fp4(3 * randn(4, 64)), randn(4, 2).mul(4).exp().to(torch.float8_e8m0fnu)

    def check(fault):
        def op(data, scales):
            return kernels.from_mxfp4((data, scales), fault)

        return harness.check(op, data, scales, reference=lambda data, scales: data * scales.repeat_interleave(32, -1))

    assert (check(None).status, faults(check("rolled"))) == ("passed", {("out", "accuracy")})


@pytest.mark.parametrize("dtype", [torch.float8_e8m0fnu, torch.float4_e2m1fn_x2], ids=str)
def test_a_subject_may_allocate_any_format(dtype):
    def op(x):
        torch.empty(8, dtype=dtype)
        return x * 2

    assert harness.check(op, randn(8), reference=lambda x: x * 2).status == "passed"


def test_an_unwritten_scale_fails():
    def op(x):
        elements, scales = kernels.to_mxfp8(x)
        stored = torch.empty(scales.shape, dtype=torch.float8_e8m0fnu)
        stored.view(torch.uint8)[:-1] = scales[:-1]
        return elements, stored

    result = harness.check(op, randn(4, 64), reference=torch.clone, outputs={"out": MXFP8})
    assert (result.status, {name for name, _ in faults(result)} >= {"out.scales"}) == ("failed", True)


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("recipe", [None, "ocp"])
def test_the_marker_allows_a_block_format_and_little_more(dtype, recipe):
    def op(x, w, gain=1.0):
        pairs = (kernels.to_mxfp8(one, recipe) for one in (x, w))
        x_held, w_held = (q.float() * (s.float() - 127).exp2().repeat_interleave(32, -1) for q, s in pairs)
        return (gain * x_held @ w_held.t()).to(x.dtype)

    def reference(x, w):
        return harness.low(x, "mxfp8") @ harness.low(w, torch.float8_e4m3fn, block=32, scale="e8m0").t()

    keys = {
        "reference": reference,
        "inputs": {"x": [16, 64], "w": [24, 64]},
        "backward": False,
        "layouts": "contiguous",
    }
    assert run_one(dtype, op=op, **keys).status == "passed"
    assert faults(run_one(dtype, op=partial(op, gain=1.05), **keys)) == {("out", "accuracy")}


def test_the_marker_says_what_it_lacks():
    result = harness.check(torch.clone, randn(8), reference=lambda x: harness.low(x, torch.int8))
    assert "int8 needs a scale" in result.reason


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32"])
def test_an_integer_may_wrap_around_only_at_the_end(dtype):
    keys = {"inputs": {"a": [130], "b": [130]}, "dtypes": dtype, "values": ["normal", "extreme"]}
    assert run_one(dtype, op=torch.add, **keys).status == "passed"
    keys["reference"] = lambda a, b: (a + b) // 2
    assert run_one(dtype, op=lambda a, b: (a & b) + ((a ^ b) >> 1), **keys).status == "passed"
    assert faults(run_one(dtype, op=keys["reference"], **keys)) == {("out", "accuracy")}


def test_an_integer_matmul_must_not_accumulate_in_16_bits():
    keys = {"reference": torch.matmul, "inputs": {"a": [5, 130], "b": [130, 3]}, "outputs": {"out": {"dtype": "int32"}}}
    assert run_one("int8", op=lambda a, b: a.int() @ b.int(), **keys).status == "passed"
    assert faults(run_one("int8", op=lambda a, b: (a.short() @ b.short()).int(), **keys)) == {("out", "accuracy")}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dtypes": "mxfp8"}, "give it as the dtype of an input or an output"),
        ({"inputs": {"x": {"shape": [32], "block": 32}}}, "with block, dtype is that of the elements"),
        ({"inputs": {"x": {"shape": [32], "dtype": "mxfp4", "block": [4, 4]}}}, "too few dimensions"),
        ({"outputs": {"out": {"dtype": "int8", "block": 0}}}, "a block's lengths are positive"),
        ({"outputs": {"out": {"dtype": "int8", "scale": "fp32"}}}, "give block too"),
    ],
)
def test_a_mistake_is_named(keys, message):
    with pytest.raises(harness.CaseError, match=message):
        harness.Case(**{"name": "c", "op": torch.clone, "inputs": {"x": [32]}} | keys)


def test_failures_record_replay_and_show_in_plain_torch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    options = (FOLDER / "cases.yaml", "--device", "cpu", "--depth", "quick", "--no-isolate")
    done = invoke("run", *options)
    assert set(statuses(tmp_path).values()) == {"failed"}, done.output
    assert "out's blocks saturate at 448 times their scale" in done.output
    assert "## Quantised outputs" in (tmp_path / "reports/latest/report.md").read_text()
    invoke("record", *options, "--out", "recorded")
    invoke("verify", "recorded", "--no-isolate", "--out", "verified")
    against_cpu = {name.replace("]", "-vs-cpu]"): "passed" for name in statuses(tmp_path)}
    assert statuses(tmp_path, "verified") == statuses(tmp_path) | against_cpu
    folders = sorted(tmp_path.glob("reports/latest/failures/*"))
    assert len(folders) == 5
    for folder in folders:
        monkeypatch.delenv("MENDED", raising=False)
        with pytest.raises(AssertionError, match="got "):
            runpy.run_path(str(folder / "repro.py"))
        assert invoke("replay", folder, "--no-isolate").exit_code == 1
        monkeypatch.setenv("MENDED", "1")
        runpy.run_path(str(folder / "repro.py"))


def per_token_fp8(x):
    scale = x.float().abs().amax(-1, keepdim=True) / 448
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


@pytest.mark.parametrize("rows", [7, 3000], ids=["with the probes of small samples", "by rows"])
@pytest.mark.parametrize("gradient", ["none", "drawn", "given"])
def test_a_reference_may_return_fp8(rows, gradient):
    x = torch.randn(rows, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    keys = {"none": {"backward": False}, "drawn": {}, "given": {"upstream": x.flip(0).to(torch.float8_e4m3fn)}}
    result = harness.check(per_token_fp8, x, reference=per_token_fp8, max_memory="40MiB", **keys[gradient])
    assert result.status == "passed", result
