"""Helpers that several test modules share."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

import harness

ROOT = Path(__file__).parent.parent
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(dtype)


def run_one(dtype="fp32", device="cpu", depth="quick", seed=0, **keys):
    """The result of a case that makes a single check."""
    (result,) = run_all(dtype, device, depth, seed, **keys)
    return result


def run_all(dtype="fp32", device="cpu", depth="quick", seed=0, **keys):
    case = harness.Case(name="case", **keys)
    return harness.run(case, dtype=dtype, device=device, depth=depth, seed=seed, isolate=False)


def output(result, name):
    return next(summary for summary in result.outputs if summary.name == name)


def faults(result):
    return {(failure.output, failure.kind) for failure in result.failures}


def truncated(values, dtype):
    """A cast towards zero."""
    nearest = values.to(dtype)
    return torch.where(nearest.to(values.dtype).abs() > values.abs(), nearest.nextafter(nearest * 0), nearest)


def write(folder, files):
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    return folder


def clean_environment():
    return {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "PYTHONPATH"))}


def command(folder, *words):
    done = subprocess.run(
        list(map(str, words)), cwd=folder, env=clean_environment(), capture_output=True, text=True, timeout=600
    )
    done.output = done.stdout + done.stderr
    return done


def cli(folder, *args):
    return command(folder, sys.executable, "-P", "-m", "harness", *args)


def pytest_in(folder, *args):
    return command(folder, sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *args)


def stored(folder, out="reports/latest"):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return json.loads((folder / out / "results.json").read_text(), parse_constant=refuse)


def statuses(folder, out="reports/latest"):
    return {result["id"]: result["status"] for result in stored(folder, out)["results"]}
