"""Helpers that several test modules share."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

import torch
from typer.testing import CliRunner

import harness
from harness.cli import app
from harness.results.result import Result

ROOT = Path(__file__).parent.parent
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}

HOSTILE = "a|b <script>alert(1)</script> [x](http://e.test) ![i](x) `c` *d* _e_ \\ &amp;\n# f\n```\n\x1b[31m"


def result(id="c[fp32-cpu]", **fields):
    return Result(**{"id": id, "case": "c", "dtype": "fp32", "device": "cpu", "status": "passed", **fields})


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(dtype)


def with_gradient(tensor, change):
    """The same values, with a fault in their backward. `change` gets the gradient in fp32 at least."""
    copy = tensor.clone()
    if copy.requires_grad:
        wide = torch.promote_types(copy.dtype, torch.float32)
        copy.register_hook(lambda grad: change(grad.to(wide)).to(grad.dtype))
    return copy


def with_accuracy(x, w, labels):
    logits = x @ w.T
    return torch.nn.functional.cross_entropy(logits, labels), (logits.argmax(-1) == labels).float().mean()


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


def scaled(factor):
    """The identity, whose gradient is wrong unless the factor is 1."""

    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad * factor)

    return Scaled.apply


def truncated(values, dtype):
    """A cast towards zero."""
    nearest = values.to(dtype)
    return torch.where(nearest.to(values.dtype).abs() > values.abs(), nearest.nextafter(nearest * 0), nearest)


@contextmanager
def set_aside(package):
    """Frees a name, such as `kernels`, that an installed package may have. Its modules are put back whole."""

    def take():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == package}

    installed = take()
    try:
        yield
    finally:
        take()
        sys.modules.update(installed)


def write(folder, files):
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    return folder


def made_once(tmp_path_factory, name, make):
    """A folder that `make` fills once for all workers. Tests must leave it as it is."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    with folder.with_suffix(".lock").open("a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.getsize(lock.name):
            make(folder)
            lock.write("made")
    return folder


def clean_environment():
    return {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "PYTHONPATH"))}


def command(folder, *words, **variables):
    environment = clean_environment() | variables
    done = subprocess.run(
        list(map(str, words)), cwd=folder, env=environment, capture_output=True, text=True, timeout=600
    )
    done.output = done.stdout + done.stderr
    return done


def invoke(*args):
    """The command in this process."""
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)


def cli(folder, *args, **variables):
    return command(folder, sys.executable, "-P", "-m", "harness", *args, **variables)


def interrupted(folder, *args, sent=signal.SIGINT):
    """The exit code after Ctrl-C in the second of two checks. The stuck process leaves its number in `pid`."""
    stuck = "import os, time\ndef op(x):\n    open('pid.tmp', 'w').write(str(os.getpid()))\n"
    stuck += "    os.rename('pid.tmp', 'pid')\n    time.sleep(600)"
    cases = "a: {op: torch.abs, inputs: {x: [3]}}\nb: {op: k.py:op, inputs: {x: [3]}}"
    write(folder, {"cases/k.py": stuck, "cases/c.yaml": cases})
    # A shell that runs the tests in the background would otherwise pass on that it ignores this signal.
    start = "import signal, harness.cli; signal.signal(signal.SIGINT, signal.default_int_handler); harness.cli.main()"
    words = [sys.executable, "-P", "-c", start, *map(str, args), "--device", "cpu", "--dtype", "fp32"]
    with subprocess.Popen(words, cwd=folder, env=clean_environment(), start_new_session=True) as process:
        deadline = time.monotonic() + 120
        while not (folder / "pid").exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        os.killpg(process.pid, sent)
        return process.wait(120)


def pytest_in(folder, *args):
    return command(folder, sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *args)


def stored(folder, out="reports/latest"):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return json.loads((folder / out / "results.json").read_text(), parse_constant=refuse)


def statuses(folder, out="reports/latest"):
    return {result["id"]: result["status"] for result in stored(folder, out)["results"]}
