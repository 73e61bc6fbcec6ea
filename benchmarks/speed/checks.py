"""The time and memory of a check, over those of the baseline. Each measure runs in a process of its own."""

import multiprocessing
import re
import statistics
import time
from functools import partial
from pathlib import Path

import baseline
import torch

import harness
from harness.oracle.expectation import Expectation
from harness.spec.parts import Tolerance
from harness.verdict.judge import judge

OPS = list(baseline.shapes(1, 1))
SIZES = [(16, 130), (64, 4099), (1024, 1024)]
# 16M elements, in so few rows that a float64 matmul does not take minutes.
LARGE = (256, 65536)
# Enough to judge those whole.
WHOLE = "16GiB"


def _start(device):
    torch.set_num_threads(1)
    baseline.device = device


def alone(function, *args):
    with multiprocessing.get_context("spawn").Pool(1, _start, (baseline.device,)) as pool:
        return pool.apply(function, args)


def seconds(run, budget=1.0, least=3):
    """The quickest of at least so many runs. Each ends by reading a verdict, which waits for a GPU."""
    times = []
    while len(times) < least or sum(times) < budget:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def more_memory(run):
    """By how many bytes the peak of resident memory exceeds what was there before. Only on Linux, or on a GPU."""
    if baseline.device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before

    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    run()
    return resident("VmHWM") - before


def checked(op, inputs):
    # torch's own layer norm fails, for its bias gradient.
    assert harness.check(op, *inputs, max_memory=WHOLE).status in ("passed", "failed")


def _one(op, size):
    inputs = baseline.tensors(op, *size)
    return seconds(lambda: checked(op, inputs)) / seconds(lambda: baseline.guessed(op, inputs))


def _explained(op, size):
    """A result that passes works out its figures only when they are read."""
    inputs = baseline.tensors(op, *size)
    ours = seconds(lambda: harness.check(op, *inputs, max_memory=WHOLE).outputs)
    return ours / seconds(lambda: baseline.guessed(op, inputs))


def _variants(op, size, *, is_read=False):
    shapes = {f"x{at}": list(shape) for at, shape in enumerate(baseline.shapes(*size)[op])}
    keys = {"values": "normal", "layouts": "contiguous", "dtypes": "bf16", "devices": baseline.device}
    case = harness.Case(name="four", op=op, inputs=shapes, variants={name: {} for name in "abcd"}, **keys)
    inputs = baseline.tensors(op, *size)

    def run():
        return [result.outputs if is_read else result.status for result in harness.run(case)]

    return seconds(run) / 4 / seconds(lambda: baseline.guessed(op, inputs))


def _by_size(measure):
    return {size: [measure(op, size) for op in OPS] for size in SIZES}


def _each(ratios):
    return ", ".join(f"{op.__name__} {ratio:.1f}" for op, ratio in zip(OPS, ratios, strict=True))


def _rows(label, measure, targets):
    for (size, ratios), target in zip(alone(_by_size, measure).items(), targets, strict=True):
        yield "{}, {}x{}".format(label, *size), statistics.geometric_mean(ratios), target, _each(ratios)


def check():
    yield from _rows("`harness.check`", _one, (5, 4, 4))


def explained():
    yield from _rows("`harness.check`, with its figures read", _explained, (5, 4, 4))


def _passing(op, inputs, reference=None):
    def run():
        assert harness.check(op, *inputs, reference=reference).status == "passed"

    return seconds(run) / seconds(lambda: baseline.guessed(op, inputs, reference))


def _block(op):
    return _passing(op, baseline.block_tensors(op))


def _recurrence(tokens):
    inputs = baseline.linear_attention_tensors(tokens)
    return _passing(baseline.linear_attention, inputs, baseline.linear_attention_by_steps)


def recurrence():
    for tokens in (256, 2048):
        ratio = alone(_recurrence, tokens)
        yield "`harness.check`, linear attention against a loop", ratio, 10, f"{tokens} tokens, 4 heads of 64"


def blocks():
    for op in baseline.BLOCKS:
        yield f"`harness.check`, {op.__name__}", alone(_block, op), 10, "256 tokens, 4 heads of 64"


def variants():
    yield from _rows("Each of 4 variants", _variants, (2, 2, 2))
    yield from _rows("Each of 4 variants, with its figures read", partial(_variants, is_read=True), (2, 2, 2))


def _verdict():
    (x,) = baseline.tensors(baseline.gelu, *LARGE)
    got = baseline.gelu(x)
    expected = Expectation(lambda inputs: {"out": baseline.gelu(inputs["x"])}, {"x": x}, x.dtype)

    want = expected.outputs["out"].to(got.dtype)

    def ours():
        expected._extents.clear()
        assert not judge(got, "out", expected, Tolerance(), "fp32", bias=True).misses

    def theirs():
        torch.testing.assert_close(got, want, rtol=0.1, atol=1e3)

    return more_memory(ours), more_memory(theirs), seconds(ours), seconds(theirs)


def verdict():
    ours, theirs, our_time, their_time = alone(_verdict)
    yield "Verdict on 16M elements, time", our_time / their_time, 1, f"{our_time:.2f} s beside {their_time:.2f} s"
    yield "The same, MB more", ours / 1e6, 64, f"`assert_close` takes {theirs / 1e6:.0f}"


def _cost(run, op, size):
    run(op, baseline.tensors(op, 16, 130))
    inputs, start = baseline.tensors(op, *size), time.perf_counter()
    return more_memory(lambda: run(op, inputs)), time.perf_counter() - start


def memory():
    ratios = [alone(_cost, checked, op, LARGE)[0] / alone(_cost, baseline.guessed, op, LARGE)[0] for op in OPS]
    yield "Peak memory at 16M elements, the worst op", max(ratios), 1.5, _each(ratios)


def elements():
    costs = [[alone(_cost, checked, op, (256, width)) for width in (4099, 40990)] for op in OPS]
    for at, name in enumerate(("Memory", "Time")):
        ratios = [large[at] / small[at] for small, large in costs]
        yield f"{name} at 10 times the elements of 256x4099", statistics.geometric_mean(ratios), 11, _each(ratios)
