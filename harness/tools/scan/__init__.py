"""`harness.scan`: which layer of a model loses the precision, and whether that matters."""

import itertools
import os
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ...errors import CaseError, Problem, show, unknown
from ...numerics.formats import torch_dtype
from ...reports.scan import Scan
from ...results.scan import Layer
from ...spec.option_text import parse_options
from ...spec.vocabulary import split_instruction_sets
from ...subjects import devices, flags, settings
from . import caveats, trees
from .emit import Emitter
from .gradients import Loss, gradients
from .impact import impacts
from .keep import keep
from .metrics import METRICS, Metric, distance, in_float64
from .passes import LowPass, run_high
from .sites import walk
from .subject import SameEps, Subject

# Told of the stage, how many of its steps are done, and of how many if that is known.
Progress = Callable[[str, int, int | None], None]
_OUTPUT = "a cast of the output"


def scan(
    model: torch.nn.Module,
    *inputs: Any,
    dtype: object = "bf16",
    device: object = "cpu",
    metric: str | Metric = "relative",
    loss: Loss | None = None,
    target: float | None = None,
    emit_cases: str | os.PathLike[str] | None = None,
    emit_tensors: bool = False,
    progress: Progress | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **keyword_inputs: Any,
) -> Scan:
    """Runs `model(*inputs, **keyword_inputs)` in `dtype` on `device`, and measures each layer. See docs/scanning.md.

    `metric(output, reference)` says how far the model's output has moved, and `target` is the most that it may say:
    given one, the scan finds modules to keep in fp32. With `loss(output)`, it also measures the gradients' range.
    `kwargs` holds keyword inputs whose names this function has taken. The model and the inputs are left as they were.
    """
    low, place = _validated(model, dtype, device, metric, target)
    if emit_tensors and emit_cases is None:
        raise CaseError([Problem("this needs --emit-cases, for a folder to write to", ("--emit-tensors",))])
    subject = Subject(model, inputs, {**keyword_inputs, **(kwargs or {})}, torch_dtype(low), place)
    measure = METRICS[metric] if isinstance(metric, str) else metric
    emitter = None
    if emit_cases is not None:
        emitter = Emitter(model, Path(emit_cases), subject.low, tensors=emit_tensors, backward=loss is not None)

    def ticks(stage: str, total: int | None = None) -> Callable[[], None]:
        done = itertools.count()

        def tick() -> None:
            if progress is not None:
                progress(stage, next(done), total)

        tick()
        return tick

    with settings.settings(place), flags.shortcuts(), warnings.catch_warnings(action="ignore"), SameEps(subject.low):
        with tempfile.TemporaryFile() as spill:
            first = LowPass(spill, ticks("own errors"), emitter.add if emitter else None)
            with subject.held_in(subject.low):
                output, seen = walk(subject, first), first.seen
            if not trees.floats(output):
                raise CaseError([Problem(f"the model returned no float tensor, but {type(output).__name__}")])
            tick = ticks("inherited errors", sum(len(layer.places) for layer in seen.values()))
            reference, second, remarks = run_high(subject, seen, spill, tick)
        reference = in_float64(reference)
        error = distance(measure, output, reference)
        moved = impacts(subject, seen, measure, ticks("impacts", len(seen)))
        figures = {name: impact for name, impact in moved.items() if not isinstance(impact, str)}
        found = kept = None
        if loss is not None:
            ticks("gradients")
            found = gradients(subject, loss)
        if target is not None:
            ticks("modules to keep")
            named = dict(model.named_modules())
            modules = [name for name, layer in seen.items() if layer.is_module and name in named]
            last = max(modules, key=lambda name: max(seen[name].places.values()), default="")
            working = [name for name in modules if seen[name].computes]
            kept = keep(subject, figures, working, last, lambda out: distance(measure, out, reference), target)
        environment = settings.environment(place)
    if emitter is not None:
        emitter.write()
    layers = [
        Layer(
            name=name,
            op=layer.op,
            kind="module" if layer.is_module else "function",
            calls=len(layer.places),
            own_error=None if caveats.is_unjudged(layer) else layer.own.ratio,
            grade=None if caveats.is_unjudged(layer) else layer.own.grade,
            inherited_error=layer.inherited,
            impact=figures.get(name),
            range=layer.range(subject.low),
            gradient_range=found.ranges.get(name) if found else None,
        )
        for name, layer in seen.items()
    ]
    return Scan(
        model=type(model).__name__,
        dtype=low,
        device=place,
        metric=metric if isinstance(metric, str) else getattr(metric, "__name__", "metric"),
        error=error,
        layers=layers,
        first_nonfinite=second.first_nonfinite or (_OUTPUT if caveats.overflows(output, reference) else None),
        has_loss=found is not None,
        first_nonfinite_gradient=found.first_nonfinite if found else None,
        loss_scales=found.scales if found else None,
        keep=kept,
        unjudged=caveats.unjudged(model, seen, moved) | caveats.stray_casts(first.casts, subject.low),
        notes=caveats.notes(model, emitter) + remarks + caveats.output_notes(output, reference),
        environment=environment,
    )


def _validated(model: object, dtype: object, device: object, metric: object, target: float | None) -> tuple[str, str]:
    options = parse_options(dtype=dtype, device=device)
    problems = []
    if not isinstance(model, torch.nn.Module):
        problems.append(Problem(f"expected a torch.nn.Module, got {type(model).__name__}", ("model",)))
    elif any(isinstance(module, torch.jit.ScriptModule) or hasattr(module, "_orig_mod") for module in model.modules()):
        problems.append(Problem("a scripted or compiled module hides its layers; give the eager one", ("model",)))
    elif any(torch.nn.parameter.is_lazy(p) or p.is_meta for p in model.parameters()):
        problems.append(Problem("its parameters have no values yet", ("model",)))
    if options.dtype not in (("fp16",), ("bf16",), ("fp32",)):
        problems.append(Problem(f"give one of fp16, bf16 and fp32, not {show(dtype)}", ("--dtype",)))
    if len(options.device) != 1 or split_instruction_sets(options.device)[1]:
        problems.append(Problem("give one device, without an instruction set", ("--device",)))
    elif trouble := devices.problem(options.device[0]):
        problems.append(Problem(trouble, ("--device",)))
    if not callable(metric) and metric not in METRICS:
        problems.append(Problem(unknown("metric", metric, METRICS), ("--metric",)))
    if target is not None and not target >= 0:
        problems.append(Problem(f"must be at least 0, got {target}", ("--target",)))
    if problems:
        raise CaseError(problems)
    return options.dtype[0], options.device[0]
