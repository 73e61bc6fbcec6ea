"""A global setting that the user's code makes holds for that code, in every check, and for nothing else."""

import builtins
import os
import random

import pytest
import torch
from support import randn, write

import harness
from harness.plan.planning import plan_all
from harness.runner.driver import Driver
from harness.runner.tasks import RunTask
from harness.spec.load import load
from harness.spec.option_text import parse_options

cuda, cudnn = torch.backends.cuda, torch.backends.cudnn


def observed():
    return [
        torch.zeros(1).device,
        torch.get_default_dtype(),
        torch.get_float32_matmul_precision(),
        torch.is_anomaly_enabled(),
        torch.is_autocast_enabled("cpu"),
        cuda.flash_sdp_enabled(),
        cuda.math_sdp_enabled(),
        cudnn.benchmark,
        os.getcwd(),
        builtins.__import__,
    ]


@pytest.mark.parametrize(
    ("change", "reported"),
    [
        (lambda: torch.set_default_device("meta"), {"default_device": "meta"}),
        (lambda: torch.set_default_dtype(torch.bfloat16), {"default_dtype": "bfloat16"}),
        (lambda: torch.set_float32_matmul_precision("high"), {"float32_matmul_precision": "high"}),
        (lambda: torch.autograd.set_detect_anomaly(True), {"anomaly_detection": True}),
        (lambda: torch.set_autocast_enabled("cpu", True), {"autocast.cpu": True}),
        (lambda: cuda.enable_flash_sdp(False), {"sdpa.flash": False}),
        (lambda: cuda.enable_math_sdp(False), {"sdpa.math": False}),
        (lambda: torch._C._set_cudnn_benchmark(True), {"cudnn.benchmark": True}),
        (lambda: os.chdir("/"), {"working_directory": "/"}),
    ],
)
def test_a_setting_that_a_call_makes_is_reported_and_does_not_leak(change, reported):
    def op(x):
        change()
        return x.tanh()

    before = observed()
    found = harness.check(op, randn(33), reference=torch.tanh)
    assert found.status == "passed", found
    assert observed() == before
    assert reported.items() <= found.flags.items()
    assert "changes global settings" in str(found)
    assert harness.check(torch.tanh, randn(33), reference=op).flags == {}
    assert observed() == before


FILES = {
    "narrow.py": "import torch\ntorch.set_default_dtype(torch.bfloat16)",
    "plain.py": "import torch\ndef op(x): return x * (torch.ones(()) / 3)\ndef third(x): return x / 3",
    "first.py": "import narrow\nfrom plain import op",
    "second.py": "from narrow import torch\nfrom plain import op",
    "late.py": "import plain\ndef op(x):\n    import narrow\n    return plain.op(x)",
    "inference.py": "import torch\ntorch.set_grad_enabled(False)\ndef op(x): return x / 3 + (x - x.detach())",
    "mover.py": "import os, torch\ndef op(x): os.chdir('/'); torch.set_default_device('meta'); return x / 3",
    "reader.py": "import os, torch\ndef op(x): return x / torch.tensor(1 if os.getcwd() == '/' else 3)",
}
EXPECTED = {
    "plain": "passed",
    "first": "failed",
    "second": "failed",
    "late": "failed",
    "inference": "failed",
    "mover": "passed",
    "reader": "passed",
}


def shuffled_results(folder, seed, workers):
    keys = "reference: plain.py:third, inputs: {x: [33]}, values: normal, layouts: contiguous"
    cases = "\n".join(f"{name}: {{op: {name}.py:op, {keys}}}" for name in EXPECTED)
    options = parse_options(device="cpu", dtype="fp32,fp16", depth="quick", isolate=False)
    checks = plan_all(load([write(folder, {**FILES, "c.yaml": cases})], options.max_memory), options)
    random.Random(seed).shuffle(checks)
    with Driver(options, workers) as driver:
        answers = driver.run([RunTask(check) for check in checks])
    return {answer.result.id: answer.result.model_dump(exclude={"seconds", "replay"}) for answer in answers}


def test_results_depend_on_neither_the_order_of_checks_nor_the_workers(tmp_path):
    # Each run has files of its own, so that another check is the first to import them.
    first, *others = (shuffled_results(tmp_path / str(seed), seed, n) for seed, n in enumerate((1, 1, 2)))
    assert {name: first[f"{name}[fp32-cpu]"]["status"] for name in EXPECTED} == EXPECTED
    assert first["first[fp32-cpu]"]["flags"] == first["late[fp16-cpu]"]["flags"] == {"default_dtype": "bfloat16"}
    assert first["plain[fp32-cpu]"]["flags"] == {}
    for other in others:
        assert other == first


def test_a_file_that_changes_the_folder_finds_its_data_as_its_own_reference_too(tmp_path):
    kernel = """
        import os, pathlib
        os.chdir(pathlib.Path(__file__).parent / "data")
        def op(x): return x * float(pathlib.Path("scale").read_text())
    """
    write(tmp_path, {"k.py": kernel, "data/scale": "2", "c.yaml": "c: {op: k.py:op, inputs: {x: [33]}}"})
    before = os.getcwd()
    found = harness.run(tmp_path, device="cpu", dtype="fp32,bf16", depth="quick", isolate=False)
    assert ([result.status for result in found], os.getcwd()) == (["passed", "passed"], before)


def test_a_subject_that_compiles_itself_starts_each_check_afresh():
    def graphs(size):
        seen.clear()
        case = harness.Case(name="c", op=op, reference=torch.tanh, inputs={"x": [size]}, layouts="contiguous")
        assert all(harness.run(case, device="cpu", dtype="fp32", depth="quick"))
        return list(seen)

    def backend(graph, inputs):
        seen.append("dynamic" if any(isinstance(value, torch.SymInt) for value in inputs) else "static")
        return graph

    torch.compiler.reset()
    seen, op = [], torch.compile(lambda x: x.tanh(), backend=backend)
    assert graphs(33) == graphs(34) == ["static"]
