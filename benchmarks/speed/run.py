"""Times the harness beside a baseline, in one run. Lower is better for every figure.

Run: python benchmarks/speed/run.py [--device cuda] [PART...]
"""

import argparse
import sys

import baseline
import checks
import commands
import fused
import large
from tabulate import tabulate

PARTS = {
    part.__name__: part
    for part in (
        *(
            checks.check,
            checks.explained,
            checks.blocks,
            checks.recurrence,
            fused.fused,
            checks.variants,
            checks.verdict,
            checks.memory,
            checks.elements,
            large.large,
            large.by_rows,
        ),
        *(commands.cases, commands.start, commands.unrelated, commands.workers),
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"], help="of the checks and their baselines")
    arguments = parser.parse_args()
    baseline.device = arguments.device
    names = arguments.parts or list(PARTS)
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}")
    rows = []
    for name in names:
        print(name, file=sys.stderr)
        for label, figure, target, detail in PARTS[name]():
            rows.append([label, f"{figure:.3g}", f"{target:.3g}", "yes" if figure <= target else "no", detail])
    print(tabulate(rows, ["Measure", "Measured", "Target", "Met", ""], "github", disable_numparse=True))
