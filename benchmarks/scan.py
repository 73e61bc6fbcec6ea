"""The time and memory of a scan of distilgpt2 with 64 tokens, beside one float64 forward of it, on one thread.

Run: python benchmarks/scan.py [fp16 bf16 fp32]
"""

import copy
import multiprocessing
import re
import runpy
import sys
import time
from pathlib import Path

import torch
from tabulate import tabulate

import harness


def seconds(run):
    start = time.process_time()
    run()
    return time.process_time() - start


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(dtype):
    torch.set_num_threads(1)
    model, inputs = runpy.run_path(str(Path(__file__).parent.parent / "examples/models.py"))["distilgpt2"]()

    def forward(dtype, repeats):
        twin = copy.deepcopy(model).to(dtype)
        with torch.no_grad():
            return min(seconds(lambda: twin(**inputs)) for _ in range(repeats))

    baseline = forward(torch.float64, 4)
    low = forward({"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}[dtype], 1)
    # This resets the peak, on Linux.
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    scan = seconds(lambda: harness.scan(model, **inputs, dtype=dtype))
    weights = 8 * sum(parameter.numel() for parameter in model.parameters())
    return [dtype, baseline, low / baseline, scan / baseline, (resident("VmHWM") - before) / weights]


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = pool.map(measure, sys.argv[1:] or ["fp16", "bf16", "fp32"], chunksize=1)
    columns = ["dtype", "float64 forward, s", "low forward over that", "scan over that", "memory over float64 weights"]
    print(tabulate(rows, columns, "github", floatfmt=".3g"))
