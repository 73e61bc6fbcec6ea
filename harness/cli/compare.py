"""`harness compare`."""

import os
import secrets
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ..errors import CaseError, Problem
from ..reports.terminal import printable
from ..results.decision import EXIT_CODES, Decision
from ..spec.case import Settings, display_path
from ..spec.load import absolute
from ..spec.option_text import parse_options
from .arguments import command

Text = str | None


@command()
def compare(
    reference: Annotated[Path, Argument(help="A file with Model, get_inputs and get_init_inputs.")],
    candidate: Annotated[Path, Argument(help="A file with ModelNew, or Model.")],
    dtype: Annotated[Text, Option("--dtype", metavar="DTYPE", help="Cast the inputs and both models to this.")] = None,
    device: Annotated[Text, Option("--device", metavar="DEVICE", help="Default: the accelerator, else cpu.")] = None,
    backward: Annotated[bool | None, Option(help="Check gradients. Default: if the candidate has a backward.")] = None,
    is_eval: Annotated[bool, Option("--eval", help="Put both models in evaluation mode.")] = False,
    same_distribution: Annotated[
        bool, Option("--same-distribution", help="Try only inputs such as get_inputs gives.")
    ] = False,
    intermediates: Annotated[Text, Option(metavar="PROMISE", help="As the key of a case, such as tf32.")] = None,
    seed: Annotated[int | None, Option("--seed", metavar="N", min=0, help="Default: a new one each time.")] = None,
    timeout: Annotated[str, Option(metavar="SECONDS", help="For each trial, compilation included.")] = "600",
    max_memory: Annotated[Text, Option(metavar="SIZE", help="The memory that one check may take.")] = None,
) -> int:
    """Decide whether a generated kernel computes what its reference does. Prints the verdict as JSON.

    Exit codes: 0 if it passed; 1 if it failed; 2 for bad usage or a reference that cannot run; 3 if inconclusive.
    """
    seed, printed = secrets.randbelow(2**31) if seed is None else seed, ""
    try:
        options = parse_options(dtype=dtype, device=device, timeout=timeout, max_memory=max_memory)
        if len(options.dtype) > 1 or len(options.device) > 1:
            raise CaseError([Problem("this gives one verdict, so name one dtype and one device")])
        if intermediates is not None:
            Settings(name="compare", intermediates=intermediates)
        for file in (reference, candidate):
            if not file.is_file() or file.suffix != ".py":
                raise CaseError([Problem("there is no such Python file", file=display_path(absolute(file)))])
        from ..tools.compare import files, job, judge

        planned = job.Job(
            reference=absolute(reference),
            candidate=absolute(candidate),
            seed=seed,
            device=_usable_device(options.device[0] if options.device else None),
            dtype=options.dtype[0] if options.dtype else None,
            backward=files.writes_a_backward(candidate) if backward is None else backward,
            is_eval=is_eval,
            intermediates=intermediates,
            max_memory=options.max_memory,
        )
        with _printing_to_stderr():
            decision, printed = judge.decide(planned, options.timeout, same_distribution=same_distribution)
    except CaseError as error:
        decision = Decision(verdict="error", kind="case", reason=str(error), seed=seed)
    typer.echo(printable(_explained(decision, printed)), err=True)
    typer.echo(decision.to_json())
    return EXIT_CODES[decision.verdict]


def _usable_device(chosen: str | None) -> str:
    import torch

    from ..subjects import devices

    if chosen is None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        return "cpu" if accelerator is None else accelerator.type
    if (problem := devices.problem(chosen)) is not None:
        raise CaseError([Problem(problem, ("--device",))])
    return chosen


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Stdout is for the verdict alone, whatever the reference or its C++ prints."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _explained(decision: Decision, printed: str) -> str:
    lines = []
    if decision.verdict != "passed" and printed.strip():
        lines += ["The candidate's process printed:", textwrap.indent(printed.rstrip(), "  | ", lambda line: True)]
    if (result := decision.trials.get(decision.trial or "")) is not None:
        lines.append(str(result))
    lines += [f"note: {note}" for note in decision.notes]
    judged = "outputs and gradients" if decision.gradients else "outputs"
    reason = decision.reason or f"its {judged} are right in {len(decision.trials)} trials"
    seed = "" if decision.kind == "case" else f" (--seed {decision.seed})"
    return "\n".join([*lines, f"{decision.verdict.upper()}: {' '.join(reason.split())}{seed}"])
