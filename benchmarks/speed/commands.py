"""The time of whole commands, each beside another one."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

CASES = Path(__file__).parents[2] / "cases"
PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider")


def cost(folder, *words):
    """Seconds, and the peak memory of the largest process."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, words)], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, words
    return time.perf_counter() - start, usage.ru_maxrss


def quickest(folder, *commands, rounds=5):
    """Taken in turns, so that a busy moment hits them all."""
    times = [[cost(folder, *words)[0] for words in commands] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


@contextmanager
def project(cases):
    """Each case makes three checks."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "cases").mkdir()
        text = "case_{}: {{op: torch.softmax, inputs: {{x: [B, D]}}, args: {{dim: -1}}, devices: cpu}}\n"
        (Path(folder) / "cases/many.yaml").write_text("".join(map(text.format, range(cases))))
        yield folder


def cases():
    costs = []
    for count in (30, 300):
        with project(count) as folder:
            costs.append(cost(folder, "-m", "harness", "run", "-n", 0, "--depth", "quick"))
    for at, name in enumerate(("Time", "Memory")):
        yield f"{name} at 10 times the cases", costs[1][at] / costs[0][at], 12, "from 30 cases"


def workers():
    with tempfile.TemporaryDirectory() as folder:
        serial, two = (
            cost(folder, *PYTEST, "-n", n, "--dist", "worksteal", f"--harness-cases={CASES}")[0] for n in "02"
        )
    yield "`pytest -n 2` over serial, on the registry", two / serial, 1 / 1.7, f"{two:.0f} s beside {serial:.0f} s"


def start():
    with project(1667) as many, project(20) as few:
        cost(few, "-m", "harness", "run", "--depth", "quick")
        commands = {
            "`harness --help`": ("-m", "harness", "--help"),
            "`harness list`, the registry": ("-m", "harness", "list", CASES),
            "`harness list`, 5,000 checks": ("-m", "harness", "list", f"{many}/cases"),
            "`harness diff`, 60 checks": ("-m", "harness", "diff", "reports/latest", "reports/latest"),
            "pytest collects 5,000 checks": (*PYTEST, "--collect-only", f"--harness-cases={many}/cases"),
        }
        torch, *times = quickest(few, ("-c", "import torch"), *commands.values())
    for name, seconds in zip(commands, times, strict=True):
        yield f"{name}, over `import torch`", seconds / torch, 1, f"{seconds:.2f} s beside {torch:.2f} s"


def unrelated():
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "test_it.py").write_text("def test_it():\n    assert 1 + 1 == 2\n")
        ours, without = quickest(folder, PYTEST, (*PYTEST, "-p", "no:precision_harness"), rounds=25)
    yield "An unrelated pytest run, over one without the plugin", ours / without, 1.03, f"{without:.2f} s without"
