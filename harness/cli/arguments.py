"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Paths = Annotated[
    list[Path] | None,
    Argument(help="Case files or folders. Default: pytest's harness_cases, else ./cases, else the shipped registry."),
]
Keyword = Annotated[str | None, Option("-k", metavar="EXPRESSION", help="Select checks by id or tag, as in pytest.")]
# Some releases of typer name an option after a metavar that spells it, as in --DTYPE, unless it is given a name.
Dtype = Annotated[
    list[str] | None, Option("--dtype", metavar="DTYPE", help="Check only this dtype. Repeat it, or use commas.")
]
Device = Annotated[list[str] | None, Option("--device", metavar="DEVICE", help="Replaces each case's devices.")]
Depth = Annotated[str, Option("--depth", metavar="DEPTH", help="How many inputs: quick, standard or full.")]
Backend = Annotated[
    list[str] | None,
    Option("--backend", metavar="BACKEND", help="Run the subjects this way: compile, autocast, cpu:avx2, jax, ..."),
]
Shard = Annotated[str | None, Option(metavar="I/N", help="Only the I-th of N parts of the checks, counted from 1.")]
Workers = Annotated[str, Option("-n", metavar="N", help="Worker processes: a number, or auto.")]
Seed = Annotated[int, Option(help="Seed of the inputs.")]
Require = Annotated[list[str] | None, Option(metavar="DEVICE", help="Exit 3 unless a check is judged on it.")]
Strict = Annotated[bool, Option("--strict", help="Fail on inconclusive checks and stale known entries.")]
Timeout = Annotated[float, Option(metavar="SECONDS", help="Limit for one sample.")]
Threads = Annotated[int, Option(help="torch threads in each worker.")]
NoIsolate = Annotated[bool, Option("--no-isolate", help="Run checks in the worker itself.")]
Out = Annotated[Path, Option(metavar="DIR", help="Folder for results.json and the reports.")]
Baseline = Annotated[Path | None, Option(metavar="FILE", help="Earlier results. Exit 1 on a regression from them.")]
MaxMemory = Annotated[str, Option(metavar="SIZE", help="Refuse a pinned sample that needs more.")]
