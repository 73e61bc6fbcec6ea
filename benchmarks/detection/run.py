"""Scores the harness, and four rules in common use, on labelled implementations.

Run: python benchmarks/detection/run.py [--seeds 101 102] [-k softmax] [--harness-only] [--correct-only] [--fused]

A variant named `ok_*` is correct. One named `bad_*` is faulty, in the dtypes that its suffix names or else in all.
"""

import argparse
import collections
import contextlib
import logging
import multiprocessing
import os
import statistics
import sys
from pathlib import Path

import torch
from rules import RULES
from tabulate import tabulate

from harness.checks.cases import execute_case
from harness.checks.op import cache
from harness.checks.op.case import OpCaseCheck
from harness.checks.op.probes import Probe
from harness.checks.result.faults import Stop
from harness.plan.execution import Execution
from harness.plan.planning import plan
from harness.spec.load import load
from harness.spec.options import Options

HERE = Path(__file__).parent
OURS = "**This harness**"
ONLY_IN = {"16bit": ("fp16", "bf16"), "fp16": ("fp16",), "bf16": ("bf16",), "fp32": ("fp32",)}


class Shared:
    """What all implementations of an op have in common. Sharing it saves time, and changes no verdict."""

    def __init__(self):
        self.samples, self.references, self.eager = None, cache.ReferenceCache(), {}


class Scored(Probe):
    """A usual check, whose outputs the other rules see too. It stops once every rule has rejected one."""

    def __init__(self, check, shared, rules):
        self.check, self.shared, self.accepting = check, shared, dict(rules)

    def run(self, context):
        self.builder = context.builder
        case = OpCaseCheck(context, self.check, cache=self.shared.references.open_for(self.check))
        # In place of the probes, which look for other faults than these subjects have.
        case.loop._probes = [self]
        if self.shared.samples is None:
            self.shared.samples = list(case.schedule.samples())
        with contextlib.suppress(Stop):
            case.loop.run(self.shared.samples)

    def after(self, judged):
        found = judged.found
        for key in judged.sound:
            got, want = found.outputs[key], found.expected.outputs[key]
            # The first implementation to run is torch's own.
            eager = self.shared.eager.setdefault((repr(found.sample.where.coordinates), key), got)
            self.accepting = {name: rule for name, rule in self.accepting.items() if rule(got, eager, want)}
        if self.check.variant.startswith("bad_") and not self.accepting and self.builder.result().failures:
            raise Stop


def is_labelled(check):
    return check.variant.startswith("ok_") or check.dtype in ONLY_IN.get(check.variant.rpartition("_")[2], check.dtype)


def score(job):
    """For one op, dtype and seed: each implementation's id, the inputs, the rules that reject it, and our message."""
    file, dtype, seed, rules, prefix = job
    torch.set_num_threads(1)
    cache._BYTES = 2**33
    logging.disable(logging.WARNING)
    (case,) = load([file], Options.max_memory)
    plain = case.model_copy(update={"values": ("normal",), "layouts": ("contiguous",)})
    rows = []
    for inputs, chosen in {"suites": case, **({"randn": plain} if rules else {})}.items():
        shared = Shared()
        planned = plan(chosen, Options(dtype=(dtype,), device=("cpu",), seed=seed))
        checks = [check for check in planned if is_labelled(check) and check.variant.startswith(prefix)]
        for check in sorted(checks, key=lambda check: (check.variant != "ok_torch", check.variant.startswith("bad_"))):
            scored = Scored(check, shared, rules)
            result = execute_case(check, scored.run, Execution(control=False))
            assert result.status != "error", result
            rejecting = rules.keys() - scored.accepting.keys()
            if result.status == "failed":
                rejecting.add(OURS)
            rows.append((check.id, seed, inputs, rejecting, result.status, str(result), resolution(result)))
    return rows


def resolution(result):
    """The coarsest among the outputs that have one."""
    return max((output.resolution or 0 for output in result.outputs), default=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103, 104, 105])
    parser.add_argument("-k", nargs="+", default=[""], help="only the case files whose paths hold one of these")
    parser.add_argument("--harness-only", action="store_true", help="skip the other rules, which is quicker")
    parser.add_argument("--correct-only", action="store_true", help="skip the faults, to count false alarms")
    parser.add_argument("--fused", action="store_true", help="score the fused kernels in place of the single ops")
    args = parser.parse_args()
    rules = {} if args.harness_only else RULES
    folder, dtypes = ("*fused", ("fp16", "bf16")) if args.fused else ("subjects", ("fp16", "bf16", "fp32"))
    files = [
        file
        for file in sorted(HERE.glob(f"{folder}/*.yaml"))
        if any(word in str(file.relative_to(HERE)) for word in args.k)
    ]
    prefix = "ok_" if args.correct_only else ""
    jobs = [(file, dtype, seed, rules, prefix) for seed in args.seeds for file in files for dtype in dtypes]
    rows = []
    with multiprocessing.get_context("spawn").Pool(os.cpu_count()) as pool:
        for done, found in enumerate(pool.imap_unordered(score, jobs), 1):
            rows += found
            print(f"\r{done}/{len(jobs)}", end="", file=sys.stderr, flush=True)
    print(file=sys.stderr)
    report(sorted(rows, key=lambda row: row[:3]), [*rules, OURS])


def report(rows, names):
    wrong = collections.defaultdict(list)
    for name, seed, inputs, rejecting, _, message, _ in rows:
        if inputs == "suites" and (OURS in rejecting) != ("[bad_" in name):
            wrong[name].append((seed, message))
    for name, found in wrong.items():
        print(f"{'MISS' if '[bad_' in name else 'ALARM'} at seeds {[seed for seed, _ in found]}: {found[0][1]}")

    def cell(rule, chosen):
        if not any(row[2] == chosen for row in rows):
            return "not run"
        counts = collections.Counter("[bad_" in row[0] for row in rows if row[2] == chosen and rule in row[3])
        return f"{counts[True]} / {counts[False]}"

    runs = [row for row in rows if row[2] == "suites"]
    faults = sum("[bad_" in row[0] for row in runs)
    vague = sum(row[4] == "inconclusive" for row in runs if "[ok_" in row[0])
    print(f"\nFaults caught of {faults} / alarms on {len(runs) - faults} correct runs, {vague} of them inconclusive\n")
    if found := [row[6] for row in runs if "[ok_" in row[0] and "-bf16-" in row[0] and row[6]]:
        print(
            f"Median resolution of the {len(found)} correct bf16 runs that have one: {statistics.median(found):.2%}\n"
        )
    print(
        tabulate(
            [[name, cell(name, "randn"), cell(name, "suites")] for name in names],
            ["Rule", "`randn`", "Suites"],
            "github",
        )
    )


if __name__ == "__main__":
    main()
