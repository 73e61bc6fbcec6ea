"""Each backend catches a planted fault, and passes its correct twin."""

import importlib.util
import os
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import DTYPES, cli, faults, output, randn, run_all, run_one, statuses, stored, write

import harness
from harness.plan.planning import plan
from harness.spec.load import load, shipped_registry
from harness.spec.option_text import parse_options

SMALL = {"inputs": {"x": [5, 33]}, "values": "normal", "layouts": "contiguous"}


def needs(*modules):
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}; run make frameworks")


def softmax(x):
    return x.softmax(-1)


def ids(chosen, **keys):
    case = harness.Case(name="c", **{"op": "kernels.op", "inputs": {"x": [3]}, "dtypes": "bf16", **keys})
    return [check.id for check in plan(case, parse_options(backend=chosen)) if "vs" not in check.id]


def test_a_runs_backends_replace_those_that_fit():
    assert ids("cpu:avx2,numpy") == ["c[cpu:avx2-bf16-cpu]", "c[numpy-bf16-cpu]"]
    assert ids("eager", backend="compile", devices="cpu") == ["c[bf16-cpu]"]
    assert ids("compile", backend="jax") == ids("jax", op="torch.abs") == ids("jax", backend="eager") == []
    assert ids("autocast", dtypes=None, devices="cpu") == ["c[autocast-fp16-cpu]", "c[autocast-bf16-cpu]"]


def test_a_framework_selects_only_its_own_cases_from_the_registry():
    """A case whose torch code is in a file of its own says so with `backend: eager`."""
    options = parse_options(backend="jax,numpy", depth="full")
    cases = load([shipped_registry()], options.max_memory)
    assert {check.case.name for case in cases for check in plan(case, options)} == {"jax_stack", "jax_unstack"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"op": "torch.abs", "inputs": {"x": [3]}, "backend": "compiled"}, "did you mean 'compile'?"),
        ({"op": "torch.abs", "inputs": {"x": [3]}, "devices": "cpu:avx2"}, "cpu:avx2 is a backend"),
        ({"optimizer": "torch.optim.SGD", "variants": {"v": {"backend": "jax"}}}, "jax does not run optimizers"),
    ],
)
def test_a_backend_that_cannot_be_meant_is_refused(keys, message):
    with pytest.raises(harness.CaseError, match=message):
        harness.run(harness.Case(name="c", **keys))


def test_a_check_that_a_backend_cannot_run_is_skipped_with_the_reason():
    (result,) = harness.run(
        harness.Case(name="c", optimizer=torch.optim.SGD), dtype="bf16", device="cpu", backend="autocast"
    )
    assert (result.status, result.reason) == ("skipped", "the backend autocast does not run optimizers")
    assert run_one(op=torch.abs, backend="autocast", **SMALL).reason == "autocast is for fp16 and bf16"


def test_compile_catches_a_fault_that_only_the_compiled_code_has():
    def faulty(x):
        return softmax(x) * (1.001 if torch.compiler.is_compiling() else 1)

    assert run_one(op=faulty, reference=softmax, **SMALL).status == "passed"
    assert run_one(op=faulty, reference=softmax, backend="compile", backward=False, **SMALL).status == "failed"
    result = run_one(op=softmax, backend="compile", **SMALL)
    assert (result.id, result.status) == ("case[compile-fp32-cpu]", "passed")
    assert [summary.name for summary in result.outputs] == ["out", "grad.x"]


def breaks_the_graph(x):
    torch._dynamo.graph_break()
    return softmax(x)


@pytest.mark.parametrize("op", [breaks_the_graph, torch.compiler.disable(softmax)])
def test_code_that_is_not_compiled_is_an_error(op):
    assert run_one(op=op, reference=softmax, backend="compile", **SMALL).status == "error"


@pytest.mark.parametrize(
    "switch",
    [
        lambda: mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"),
        lambda: torch.compiler.set_stance("force_eager"),
        lambda: torch._dynamo.config.patch(disable=True),
    ],
)
def test_a_compiler_that_is_turned_off_is_an_error(switch):
    with switch():
        assert run_one(op=softmax, backend="compile", **SMALL).status == "error"


def test_compile_does_not_give_up_after_eight_graphs(monkeypatch):
    graphs = []
    monkeypatch.setattr("harness.subjects.private.inductor", lambda graph, inputs: graphs.append(graph) or graph)
    keys = {"inputs": {"x": "$shape"}, "sweep": {"shape": [[1] * rank + [3] for rank in range(12)]}, "backward": False}
    assert run_one(op=softmax, backend="compile", layouts="contiguous", **keys).status == "passed"
    assert len(graphs) >= 12


LINEAR = {"inputs": {"x": ["B", "D"], "w": [5, "D"]}, "backend": "autocast"}


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_autocast_gives_fp32_inputs_and_allows_its_roundings(dtype):
    seen = set()

    def block(x, w):
        hidden = F.linear(x, w)
        seen.add((x.dtype, hidden.dtype))
        return hidden.float().tanh()

    result = run_one(dtype, op=block, reference=lambda x, w: F.linear(x, w).tanh(), **LINEAR)
    assert (result.status, output(result, "out").grade) == ("passed", "low")
    assert seen == {(torch.float32, DTYPES[dtype]), (torch.float32, torch.float32)}


@pytest.mark.parametrize("tolerance", [{"ulp": 2}, "exact"])
def test_autocast_counts_an_explicit_tolerance_in_the_tested_dtype(tolerance):
    keys = {
        "inputs": {"x": [3, 1], "y": [1, 1]},
        "tolerance": tolerance,
        "outputs": {"grad.y": {"tolerance": "derived"}},
    }
    assert run_one("bf16", op=torch.mm, backend="autocast", **keys).status == "passed"


def test_a_wrong_forward_fails_though_the_backward_has_no_kernel():
    def op(factor):
        class ForwardOnly(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * factor)

            @staticmethod
            def backward(ctx, grad):
                raise NotImplementedError("\"scale\" not implemented for 'Float'")

        return run_one(op=ForwardOnly.apply, reference=lambda x: x * 2, **SMALL)

    assert (op(2).status, op(2.5).status, op(2.5).samples) == ("inconclusive", "failed", 1)


def test_autocast_catches_a_step_that_should_have_been_kept_in_fp32():
    def phases(x, w):
        """Rotary angles as a matmul of positions and frequencies, which autocast rounds."""
        return (x[:, :1] @ w[:1]).float().cos()

    def kept(x, w):
        with torch.autocast("cpu", enabled=False):
            return phases(x, w)

    keys = {"reference": lambda x, w: (x[:, :1] @ w[:1]).cos(), "intermediates": {"forward": "fp32"}, **LINEAR}
    assert faults(run_one("bf16", op=phases, **keys)) == {("out", "accuracy")}
    assert run_one("bf16", op=kept, **keys).status == "passed"
    assert run_one("bf16", op=lambda x, w: F.linear(x, w) * 1.05, reference=F.linear, **LINEAR).status == "failed"


def test_each_instruction_set_runs_its_own_kernels(tmp_path):
    kernels = """
        import torch

        def op(x, wrong_in):
            return x.tanh() * (1.01 if torch.backends.cpu.get_cpu_capability() == wrong_in else 1)

        def reference(x):
            return x.tanh()
    """
    cases = """
        c:
          op: k.py:op
          reference: k.py:reference
          inputs: {x: [33]}
          variants: {default: {wrong_in: DEFAULT}, avx2: {wrong_in: AVX2}, avx512: {wrong_in: AVX512}}
        sgd: {optimizer: torch.optim.SGD, reference: sgd, steps: 2, params: [[33]]}
    """
    write(tmp_path, {"k.py": kernels, "c.yaml": cases})
    backends = ["cpu:default", "cpu:avx2", "cpu:avx512"]
    results = harness.run(tmp_path, dtype="fp32", backend=backends, depth="quick", isolate=False)
    features = {"default": True, "avx2": torch.cpu._is_avx2_supported(), "avx512": torch.cpu._is_avx512_supported()}
    assert len(results) == 12
    for result in results:
        name = result.backend.removeprefix("cpu:")
        assert result.status == ("skipped" if not features[name] else "failed" if result.variant == name else "passed")


def test_an_instruction_set_never_passes_in_a_process_that_has_another():
    if torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("this process has the default kernels")
    result = run_one(op=lambda x: x.tanh(), backend="cpu:default", **SMALL)
    assert result.status == "error"
    assert "needs a child process" in result.reason
    assert run_one(op=torch.tanh, backend="cpu:default", **SMALL).status == "passed"


def numpy_sum(x):
    return x.astype(np.float64).sum(-1).astype(x.dtype)


def numpy_running_sum(x):
    return x.cumsum(-1, dtype=x.dtype)[..., -1]


@needs("ml_dtypes")
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_numpy_catches_a_narrow_accumulator(dtype):
    keys = {"reference": lambda x: x.sum(-1), "inputs": {"x": ["B", "D"]}, "backend": "numpy"}
    result = run_one(dtype, op=numpy_sum, **keys)
    assert (result.status, result.notes) == ("passed", ["NumPy has no autodiff, so no gradient was checked"])
    assert faults(run_one(dtype, op=numpy_running_sum, **keys)) == {("out", "accuracy")}


def test_the_guards_hold_for_numpy():
    def unwritten(x):
        out = np.empty_like(x)
        out[1:] = -x[1:]
        return out

    def result(op, **keys):
        return run_one(op=op, reference=torch.neg, backend="numpy", **{**SMALL, **keys})

    assert faults(result(lambda x: np.negative(x, out=x))) == {("x", "mutation")}
    assert faults(result(unwritten)) == {("out", "nonfinite")}
    assert result(lambda x: -x.ravel("K").reshape(x.shape), layouts="transposed").status == "failed"
    assert result(lambda x: (-x[::-1])[::-1], layouts="transposed").status == "passed"


def test_a_numpy_op_can_be_its_own_reference():
    result = run_one("fp16", op=np.exp, backend="numpy", inputs={"x": ["N"]})
    assert result.status == "passed"
    assert any("outside torch" in note for note in result.notes)


@needs("jax")
@pytest.mark.parametrize("dtype", ["bf16", "fp32", "fp64"])
def test_jax_gradients_come_from_its_own_autodiff(dtype):
    import jax

    keys = {"reference": lambda x: x * x, "backend": "jax", **SMALL}
    assert run_one(dtype, op=lambda x: x * x, **keys).status == "passed"
    assert faults(run_one(dtype, op=lambda x: x * jax.lax.stop_gradient(x), **keys)) == {("grad.x", "accuracy")}


@needs("jax")
def test_jax_indices_may_be_narrow_and_its_ops_may_be_their_own_reference():
    import jax

    result = run_one(op=lambda x: jax.lax.top_k(x, 3), reference=lambda x: x.topk(3), backend="jax", **SMALL)
    assert (result.status, output(result, "out.1").dtype) == ("passed", "int32")
    assert run_one(op=jax.numpy.tanh, backend="jax", **SMALL).status == "passed"


@needs("paddle")
def test_paddle_has_its_own_autodiff_and_its_missing_kernels(tmp_path):
    kernels = """
        import paddle

        def square(x): return x * x
        def detached(x): return x * x.detach()
        def overwrites(x): return x.detach().multiply_(x.detach())
        def unwritten(x): return paddle.empty_like(x)
    """
    cases = """
        c:
          backend: paddle
          reference: k.py:square
          inputs: {x: [5, 33]}
          dtypes: fp32
          variants: {square: {op: k.py:square}, detached: {op: k.py:detached}, overwrites: {op: k.py:overwrites},
                     unwritten: {op: k.py:unwritten}}
        unstack: {op: paddle.unstack, backend: paddle, reference: torch.unbind, inputs: {x: [2, 3]}}
    """
    write(tmp_path, {"k.py": kernels, "c.yaml": cases})
    square, detached, overwrites, unwritten, *unstack = harness.run(tmp_path, device="cpu", depth="quick")
    assert (square.status, faults(detached)) == ("passed", {("grad.x", "accuracy")})
    assert ("x", "mutation") in faults(overwrites)
    assert ("out", "nonfinite") in faults(unwritten)
    assert [(result.status, result.kind) for result in unstack] == [("skipped", "kernel")] * 2 + [("passed", None)]


def test_a_missing_framework_is_a_visible_skip():
    with mock.patch.dict("sys.modules", {"jax": None}) as modules:
        modules.pop("harness.subjects.backends.jax_arrays", None)
        (result,) = run_all(op="jax.numpy.tanh", backend="jax", **SMALL)
    assert (result.status, result.kind) == ("skipped", "module")
    assert result.reason.startswith("requires the backend jax")


def test_check_takes_a_backend():
    assert harness.assert_accurate(np.tanh, randn(33), reference=torch.tanh, backend="numpy").backend == "numpy"


def test_another_package_adds_a_backend_through_an_entry_point(tmp_path):
    files = {
        "site/extra-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: extra\nVersion: 1.0",
        "site/extra-1.0.dist-info/entry_points.txt": """
            [precision_harness.backends]
            traced = torch.fx:symbolic_trace
            sloppy = extra:sloppy
            absent = not_installed:wrap
        """,
        "site/extra.py": "def sloppy(subject): return lambda x: subject(x.half()).float()",
        "cases/k.py": "def op(x): return x.tanh()",
        "cases/c.yaml": "c: {op: k.py:op, inputs: {x: [33]}, dtypes: fp32, devices: cpu}",
    }
    write(tmp_path, files)
    done = cli(tmp_path, "run", "--backend", "traced,sloppy,absent", "-n", "0", PYTHONPATH=str(tmp_path / "site"))
    assert list(statuses(tmp_path).values()) == ["passed", "failed", "skipped"], done.output
    assert stored(tmp_path)["results"][1]["replay"].endswith("'c[sloppy-fp32-cpu]' --backend sloppy")
