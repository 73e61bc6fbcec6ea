"""The Triton example: it compiles for a GPU, and faults planted in it are caught."""

import importlib
import sys

import pytest
import torch
from support import DTYPES, ROOT, command, faults, randn, run_all, run_one

import harness
from harness.references.weight_norm import weight_norm_and_norms

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

CASES = ROOT / "cases"
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(CASES)
    example = importlib.import_module("weight_norm_triton")

OUTPUTS = {"w": {}, "norms": {"dtype": "fp32"}}
CASE = {
    "reference": weight_norm_and_norms,
    "inputs": {"v": [67, 130], "g": [67, 1]},
    "outputs": OUTPUTS,
    "intermediates": "fp32",
    "layouts": "contiguous",
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))]
needs_compiler = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="TRITON_INTERPRET turns the compiler off")


def operands(shape, dim, dtype=torch.float32, device="cpu"):
    gains = [size if index == dim else 1 for index, size in enumerate(shape)]
    return randn(*shape, dtype=dtype).to(device), randn(*gains, dtype=dtype, seed=1).to(device)


def assert_accurate(v, g, dim):
    keys = {"reference": weight_norm_and_norms, "outputs": OUTPUTS, "intermediates": "fp32"}
    harness.assert_accurate(example.weight_norm, v, g, args={"dim": dim}, **keys)


def compile_for_sm90(kernel, dtype, dim, tile):
    def type_of(parameter):
        if parameter.name.endswith("_ptr"):
            return "*fp32" if parameter.name == "norms_ptr" else f"*{dtype}"
        return "constexpr" if parameter.is_constexpr else parameter.annotation_type

    constants = {"FIRST_DIM": dim == 0, "TILE_SLICES": tile[0], "TILE_LENGTH": tile[1]}
    source = triton.compiler.ASTSource(kernel, {each.name: type_of(each) for each in kernel.params}, constants)
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    return triton.compile(source, target=target, options=example.OPTIONS)


@needs_compiler
@pytest.mark.parametrize("dim", [0, 1], ids=["first", "last"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_kernel_compiles_after_an_interpreted_run(tmp_path, monkeypatch, dtype, dim):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    v, g = operands((3, 5), dim, DTYPES[dtype])
    example.weight_norm(v.requires_grad_(), g, dim)[0].sum().backward()
    tiles = {example.compiled_tile(length, dim) for length in range(5000)}
    assert len(tiles) == 2
    for kernel in (example.forward_kernel, example.backward_kernel):
        for tile in tiles:
            code = compile_for_sm90(kernel, dtype, dim, tile).asm
            assert code["cubin"].startswith(b"\x7fELF")
            assert "div.rn.f32" in code["ptx"]
            assert [word for word in (".approx", "div.full", ".ftz") if word in code["ptx"]] == []
    assert len(list(tmp_path.rglob("*.cubin"))) == 4


@triton.jit
def failing_kernel(x_ptr):
    tl.sum(tl.zeros((4,), tl.float32), 3)


def test_interpreting_leaves_nothing_patched():
    owners = (tl, tl.core, tl.math, tl.tensor, tl.dtype, triton.JITFunction, triton.runtime.Autotuner)

    def attributes():
        return {(owner, name): getattr(owner, name) for owner in owners for name in dir(owner) if name != "__dict__"}

    before = attributes()
    example.weight_norm(*operands((3, 5), 0))
    with pytest.raises(ValueError, match="axis"), harness.interpret_triton():
        failing_kernel[(1,)](torch.ones(1))
    assert attributes() == before


def test_it_runs_with_the_interpreter_switched_on():
    script = f"""
import os, sys
sys.path[:] = {[str(CASES), *sys.path]!r}
os.environ['TRITON_INTERPRET'] = '1'
import torch, triton, weight_norm_triton as example
assert not isinstance(example.forward_kernel, triton.JITFunction)
g = torch.tensor([[10.0]], requires_grad=True)
w, norms = example.weight_norm(torch.tensor([[3.0, 4.0]]), g, 0)
w.backward(torch.tensor([[5.0, 0.0]]))
print(w.tolist(), norms.item(), g.grad.item())
"""
    done = command(ROOT, sys.executable, "-c", script)
    assert done.stdout == "[[6.0, 8.0]] 5.0 3.0\n", done.output


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("shape", "dim"), [((259, 7), 0), ((11, 5, 103), 0), ((7, 259), 1), ((3, 43, 35), 2)], ids=str)
def test_the_gpus_tiles_cover_several_programs_and_steps(monkeypatch, device, shape, dim):
    monkeypatch.setattr(example, "interpreted_tile", lambda slices, length: example.compiled_tile(length, dim))
    assert_accurate(*operands(shape, dim, torch.float16, device), dim)


def test_outputs_have_torchs_shapes_and_the_norms_no_gradient():
    for shape, dim in [((4, 3, 2), 0), ((4, 3, 2), 2), ((4,), 0)]:
        v, g = operands(shape, dim, torch.bfloat16)
        w, norms = example.weight_norm(v.requires_grad_(), g, dim)
        torch.testing.assert_close((w, norms), torch._weight_norm_interface(v, g, dim))
        assert (w.requires_grad, norms.requires_grad) == (True, False)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)], ids=str)
def test_empty_tensors(shape):
    w, norms = example.weight_norm(*operands(shape, 0))
    assert w.shape == shape
    assert torch.equal(norms, torch.zeros(shape[0], 1))


# The text to replace, its replacement, the dtype, and a failure that must follow.
PLANTED = {
    "truncating_cast": (
        "scale * head_v, head_mask",
        "(scale * head_v).to(tl.bfloat16, fp_downcast_rounding='rtz'), head_mask",
        "bf16",
        ("w", "accuracy"),
    ),
    "no_other": ("mask, other=0.0)", "mask)", "fp32", ("norms", "accuracy")),
    # A slice's tail runs into the next slice. It stays inside the tensor, so that this process survives.
    "no_tail_mask": ("(column < length)", "(offsets < slices * length)", "fp32", ("norms", "accuracy")),
    "norms_in_16_bits": (
        "_store(norms_ptr, rows, norms,",
        "_store(norms_ptr, rows, norms.to(v_ptr.dtype.element_ty),",
        "fp16",
        ("grad.v", "accuracy"),
    ),
    "squares_in_16_bits": (
        "head_v * head_v",
        "(head_v * head_v).to(tl.bfloat16).to(tl.float32)",
        "bf16",
        ("w", "accuracy"),
    ),
    "norm_held_constant": ("along_v * head_v", "0.0", "fp32", ("grad.v", "accuracy")),
}


def run_copy(folder, source, dtype):
    (folder / "kernel.py").write_text(source)
    return run_one(dtype, op=f"{folder}/kernel.py:weight_norm", **CASE)


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_unchanged_copy_passes(tmp_path, dtype):
    result = run_copy(tmp_path, (CASES / "weight_norm_triton.py").read_text(), dtype)
    assert result.status == "passed", str(result)


@pytest.mark.parametrize(("old", "new", "dtype", "fault"), PLANTED.values(), ids=PLANTED)
def test_a_planted_fault_is_caught(tmp_path, old, new, dtype, fault):
    source = (CASES / "weight_norm_triton.py").read_text()
    assert source.count(old) == 1
    result = run_copy(tmp_path, source.replace(old, new), dtype)
    assert result.status == "failed", str(result)
    assert fault in faults(result)


@pytest.mark.parametrize("dim", [1, -1, 3])
def test_other_dims_are_refused(dim):
    with pytest.raises(RuntimeError, match=f"first or the last .* got {dim}"):
        example.weight_norm(*operands((2, 3, 4), 1), dim)


@pytest.mark.parametrize(
    ("v", "g", "message"),
    [
        (torch.ones(2, 3), torch.ones(1, 1), r"shape \[2, 1\]"),
        (torch.ones(2, 3), torch.ones(2, 1).half(), "must share"),
        (torch.ones(2, 3).double(), torch.ones(2, 1).double(), "must share"),
        (torch.ones(2, 3), torch.ones(2, 1, device="meta"), "one device"),
    ],
)
def test_operands_that_do_not_fit_are_refused(v, g, message):
    with pytest.raises(RuntimeError, match=message):
        example.weight_norm(v, g, 0)


def test_another_device_is_a_missing_kernel():
    results = run_all(device="lazy", op=example.weight_norm, **CASE)
    assert [(result.status, result.kind) for result in results] == [("skipped", "kernel")] * 2
    assert "weight_norm is not currently implemented for the lazy device" in results[0].reason
