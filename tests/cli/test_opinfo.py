"""`harness run --opinfo`. Importing the database changes much in a process, so no test does that in pytest's own."""

import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerator import DEVICE, simulated, wrong
from support import invoke

from harness.checks.opinfo.private import database


def run(keyword, *flags):
    """The exit code, and the results by their ids."""
    with tempfile.TemporaryDirectory() as out:
        done = invoke("run", "--opinfo", "-k", keyword, "--out", out, *flags)
        results = json.loads(Path(out, "results.json").read_text())["results"]
    return done.exit_code, {result["id"]: result for result in results}


def run_here(keyword, *flags):
    return run(keyword, "--no-isolate", *flags)


@simulated
def test_it_runs_in_a_child_and_says_how_to_run_a_check_again():
    code, results = run("nn.functional.gelu", "--device", "cpu", "-n", "1")
    assert code == 0
    assert {name: result["status"] for name, result in results.items()} == {
        f"nn_functional_gelu[{dtype}-cpu]": "passed" for dtype in ("fp16", "bf16", "fp32")
    }
    replay = results["nn_functional_gelu[bf16-cpu]"]["replay"]
    assert replay == "harness run --opinfo -k 'nn_functional_gelu[bf16-cpu]'"


@pytest.mark.parametrize(
    ("name", "outputs"),
    [
        ("eye", {"out"}),
        ("nonzero", {"out"}),
        ("sgn", {"out", "grad.input"}),
        ("linalg_eig", {"out.0", "out.1", "grad.input"}),
        ("nn_functional_dropout", {"out", "grad.input"}),
        ("nn_functional_batch_norm", {"out", "arg0", "arg1", "grad.input", "grad.arg2", "grad.arg3"}),
    ],
)
@simulated
def test_each_kind_of_op_passes_with_all_its_outputs(name, outputs):
    _, results = run_here(f"{name}[", "--device", "cpu", "--dtype", "fp32")
    result = results[f"{name}[fp32-cpu]"]
    assert result["status"] == "passed"
    assert {output["name"] for output in result["outputs"]} >= outputs


@pytest.mark.parametrize(
    ("name", "kind", "reason"),
    [
        ("empty_like", "op", "uninitialised memory"),
        ("cauchy", "op", "random numbers"),
        ("to_sparse", "op", "sparse tensor"),
        ("as_strided_partial_views", "op", "memory around its input"),
        ("bitwise_and", "kernel", "OpInfo lists no fp32"),
    ],
)
@simulated
def test_what_cannot_be_judged_is_a_skip_with_its_reason(name, kind, reason):
    code, results = run_here(f"{name}[", "--device", "cpu", "--dtype", "fp32")
    result = results[f"{name}[fp32-cpu]"]
    assert (code, result["status"], result["kind"]) == (3, "skipped", kind)
    assert reason in result["reason"]


@pytest.mark.parametrize(("name", "op"), [("cumsum", "cumsum"), ("signal_windows_hann", "linspace")])
@simulated
def test_a_wrong_kernel_of_a_device_fails_and_the_right_one_passes(name, op):
    arguments = (f"{name}[ and not masked", "--device", DEVICE, "--dtype", "fp32", "--reference-device", "cpu")
    code, results = run_here(*arguments)
    assert (code, [result["status"] for result in results.values()]) == (0, ["passed", "passed"])
    with wrong(op, 1.001):
        code, results = run_here(*arguments)
    assert (code, [result["status"] for result in results.values()]) == (1, ["failed", "failed"])
    assert any(note.startswith("sample ") for note in results[f"{name}[fp32-{DEVICE}]"]["notes"])


@simulated
def test_eigenvalues_may_come_in_any_order_but_must_keep_their_vectors():
    eig = torch.linalg.eig

    def status(flip_vectors):
        def reversed_in_fp32(matrix):
            values, vectors = eig(matrix)
            if matrix.dtype == torch.float64:
                return values, vectors
            return values.flip(-1), flip_vectors(vectors)

        with mock.patch.object(database()["linalg.eig"], "op", reversed_in_fp32):
            _, results = run_here("linalg_eig[", "--device", "cpu", "--dtype", "fp32")
        return results["linalg_eig[fp32-cpu]"]["status"]

    assert [status(lambda vectors: vectors.flip(-1)), status(torch.clone)] == ["passed", "failed"]


@simulated
def test_the_places_of_a_split_stay_on_the_cpu():
    code, results = run_here("tensor_split and not vs-cpu", "--device", DEVICE, "--dtype", "fp32")
    assert (code, [result["status"] for result in results.values()]) == (0, ["passed"])


@simulated
def test_the_depth_says_how_many_samples_run():
    counts = []
    for depth in ("quick", "standard", "full"):
        _, results = run_here("argwhere[", "--device", "cpu", "--dtype", "fp32", "--depth", depth)
        counts.append(results["argwhere[fp32-cpu]"]["samples"])
    assert counts[:2] == [1, 2]
    assert counts[2] > 2


def test_without_expecttest_it_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "expecttest", None)
    done = invoke("run", "--opinfo", "--out", tmp_path)
    assert done.exit_code == 2
    assert "pip install expecttest" in done.output


@pytest.mark.parametrize("extra", [["cases"], ["--record", "recording"]])
def test_it_refuses_case_files_and_recordings(extra, tmp_path):
    done = invoke("run", "--opinfo", "--out", tmp_path, *extra)
    assert done.exit_code == 2
    assert "--opinfo: this takes no case files, and makes no recording" in done.output
