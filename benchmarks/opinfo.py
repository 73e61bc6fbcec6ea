"""How torch's own ops fare in `harness run --opinfo` on the CPU, and how often a gain planted in them is caught.

Run: python benchmarks/opinfo.py [-k EXPRESSION] [--seed N]
"""

import argparse
from collections import Counter
from unittest import mock

import torch
from tabulate import tabulate

from harness.checks.cases import run_case
from harness.checks.opinfo.calls import OpInfoCaller
from harness.checks.opinfo.check import BY_NATURE, all_cases
from harness.cli.selection import matching
from harness.numerics.formats import has_fractions, widened
from harness.plan.execution import Execution
from harness.plan.planning import plan_all
from harness.spec.options import Options

GAINS = {"bf16": 8 * torch.finfo(torch.bfloat16).eps, "fp32": 1e-4}
HOW = Execution(threads=1, control=False)


def with_gain(out, gain):
    """The gradients stay right, so only the output itself can show it."""
    if not has_fractions(out):
        return out
    wide = out.to(torch.complex128 if out.is_complex() else torch.float64)
    change = torch.where(wide.isfinite(), wide * gain, 0).detach()
    return (wide + change).to(out.dtype)


def is_caught(check):
    """None if the gain changes no value, as in an op that gives only integers or zeros."""
    plain_call, has_changed = OpInfoCaller.__call__, False

    def faulty_call(caller, *args, **kwargs):
        nonlocal has_changed
        outputs = plain_call(caller, *args, **kwargs)
        if caller._is_reference:
            return outputs
        faulty = {name: with_gain(out, GAINS[check.dtype]) for name, out in outputs.items()}
        for name, out in outputs.items():
            has_changed |= not torch.allclose(widened(out), widened(faulty[name]), 0, 0, equal_nan=True)
        return faulty

    with mock.patch.object(OpInfoCaller, "__call__", faulty_call):
        result = run_case(check, HOW)
    return any(failure.kind in ("accuracy", "bias") for failure in result.failures) if has_changed else None


def why_skipped(check, result):
    """Without what varies from one check to the next."""
    return result.reason.replace(check.dtype, "such dtype").partition(", since ")[0]


def measure(check, counts):
    result = run_case(check, HOW)
    counts[result.status] += 1
    if result.status == "skipped":
        counts[f"skipped: {why_skipped(check, result)}"] += 1
    if result.status == "skipped" and result.kind != BY_NATURE:
        return
    if result.status != "passed":
        print(f"{result.status} {check.id}: {result.reason}", flush=True)
        return
    forward = [output for output in result.outputs if not output.name.startswith("grad.")]
    counts["low"] += any(output.grade == "low" for output in forward)
    if (caught := is_caught(check)) is not None:
        counts["planted"] += 1
        counts["caught"] += caught
    if caught is False:
        print(f"gain missed in {check.id}", flush=True)


def share(part, whole):
    return f"{part} of {whole} ({part / max(whole, 1):.1%})"


def column(counts, skips):
    judged = sum(counts[status] for status in ("passed", "failed", "inconclusive", "error"))
    return {
        "passed": share(counts["passed"], judged),
        "of those, with a forward of grade low": counts["low"],
        "failed": counts["failed"],
        "inconclusive": counts["inconclusive"],
        "error": counts["error"],
        "planted gain caught": share(counts["caught"], counts["planted"]),
        **{label: counts[label] for label in skips},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", dest="keyword", metavar="EXPRESSION")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    cases, options = all_cases(), Options(dtype=tuple(GAINS), device=("cpu",), seed=arguments.seed)
    counts = {dtype: Counter() for dtype in GAINS}
    for check in matching(plan_all(cases, options), arguments.keyword):
        measure(check, counts[check.dtype])
    counts["both"] = sum(counts.values(), Counter())
    skips = [label for label, _ in counts["both"].most_common() if label.startswith("skipped")]
    columns = [column(own, skips) for own in counts.values()]
    rows = [[label, *(own[label] for own in columns)] for label in columns[0]]
    print(f"\ntorch {torch.__version__}, whose database has {len(cases)} entries")
    print(tabulate(rows, ["", *counts], "github"))


if __name__ == "__main__":
    main()
