"""Makes the files of a saved failure. The inputs are drawn again, so this also works after a crash."""

import functools
import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import save
from torch import Tensor

from ...checks.op.case import op_of, work_at
from ...checks.op.costs import Costs
from ...checks.op.masks.recovery import seed_of
from ...checks.op.probes import PROBES
from ...checks.op.reference import OpExpectation, OpReference
from ...checks.op.states import as_promised
from ...checks.op.subject import gradient_keys
from ...checks.optimizer.hyper import Hyper
from ...checks.optimizer.reference import hyper_defaults, rule_of
from ...checks.result.groups import folded
from ...inputs.derived import large_alone, scaled_within
from ...inputs.protocol import CheckProtocol, latest_protocol
from ...inputs.sample import Sample, Where
from ...inputs.scenarios import Scenario, Scenarios
from ...inputs.schedule import Schedule
from ...inputs.upstream import takes_upstream, upstream_for
from ...numerics.formats import torch_dtype
from ...plan.check import CaseCheck, OutputKey, Role, gradient_key, output_key
from ...plan.execution import Actor
from ...results import failures
from ...results.records import Failure
from ...results.result import Result
from ...spec import grid, resolve, vocabulary
from ...spec.case import display_path, folder, source_file
from ...spec.option_text import as_typed
from ...spec.options import RUNNING, Options
from ...subjects import settings
from ...subjects.call_log import CallLog
from ...subjects.interpreter.record import Interpretation
from ...subjects.interpreter.session import interpreting
from . import stored
from .op_script import op_script, right_values
from .optimizer_script import optimizer_script
from .probes import WRITERS
from .probes.base import ProbeScript
from .script import Script

# The files travel in a test report. A larger sample is drawn again by its seed.
_MOST_BYTES = 64 * 2**20


class Captured(NamedTuple):
    inputs: dict[str, Any] | None  # None where only the whole check shows the failure
    tensors: dict[str, Tensor]
    script: str | None


_NOTHING = Captured(None, {}, None)


def try_capture(check: CaseCheck, result: Result, target: Path, options: Options) -> dict[str, bytes]:
    """Nothing if the user's code raises here too. The verdict stands, and its command still runs the check again."""
    try:
        return _capture(check, result, target, options)
    except (Exception, SystemExit):
        return {}


def _capture(check: CaseCheck, result: Result, target: Path, options: Options) -> dict[str, bytes]:
    """`target` is where the files will lie."""
    failure = Failure(kind=str(result.kind), sample=result.sample) if result.sample else result.failures[0]
    script = Script(check, result, failure, target, options.threads)
    protocol = latest_protocol(check.depth, PROBES, options.max_memory)
    with resolve.importing_from(folder(check.case)), settings.settings(check.device), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # The reference may launch kernels too.
        with interpreting(Interpretation(is_subject=False)):
            found = _of_optimizer(script, protocol) if check.is_optimizer else _of_op(script, protocol)
    if sum(tensor.nbytes for tensor in found.tensors.values()) > _MOST_BYTES:
        found = _NOTHING
    case_file = source_file(check.case) or Path()
    saved = failures.SavedFailure(
        files=[Path(path).as_posix() for path in (os.path.relpath(case_file, target), display_path(case_file))],
        depth=check.depth,
        seed=check.seed,
        options={name: as_typed(name, getattr(options, name)) for name in RUNNING},
        result=result,
        inputs=found.inputs,
    )
    files = {failures.DESCRIPTION: saved.to_json(indent=1).encode()}
    if found.tensors:
        files[failures.TENSORS] = save({name: tensor.contiguous().clone() for name, tensor in found.tensors.items()})
    if found.script is not None:
        files[failures.SCRIPT] = found.script.encode()
    return files


def _is_at(where: Where, failure: Failure) -> bool:
    """The failure may say more, such as the step."""
    return where.coordinates == replace(Where.from_coordinates(failure.sample), step=None).coordinates


def _of_op(script: Script, protocol: CheckProtocol) -> Captured:
    check, failure = script.check, script.failure
    op = op_of(check, protocol)
    reference, subject = OpReference(op), op.subject()
    work = functools.partial(work_at, check.case, reference, subject.module)
    if (sample := _failing_sample(check, Schedule(check, protocol, subject.module, work), failure)) is None:
        return _NOTHING
    if not Costs(check, reference, protocol.max_memory).fits(sample):
        return _NOTHING
    output = _output_of(failure, sample)
    if not check.traits.gradients or (sample.special and not (output and output.is_gradient)):
        sample = sample.forward_only()
    returned, is_random = [output_key(summary.name) for summary in script.result.outputs], False
    rests_on_others = False
    # The check leaves out those that torch does not differentiate.
    if judged := [name for name in sample.signature.gradients if str(folded(gradient_key(name))) in map(str, returned)]:
        sample = sample.with_gradients(judged)
    op.extras.first = next((key.path for key in returned if key.path not in sample.signature.mutable), None)
    if not (script.result.sample and script.result.reason.startswith(f"the {Actor.REFERENCE} ")):
        first = OpExpectation(check, reference, sample, returned, {})
        outputs, is_random = first.outputs, first.findings.random_note is not None
        # Only an ordinary sample shows whether the ceiling allows an attention to round its scores.
        rests_on_others = first.needs_ceiling and first.findings.has_scores_of_inputs
        like = {key: outputs[key].to(script.dtype_of(key)) for key in takes_upstream(check, outputs)}
        sample = replace(sample, upstream=replace(sample.upstream, given=upstream_for(check, sample, like)))
    inputs, tensors = stored.from_sample(sample)
    if is_random and failure.probe is None:
        if script.judges_all_elements:
            # The right values depend on the subject's masks.
            return _NOTHING
        script.seed = seed_of(check, sample)
    if script.judges_all_elements and output is not None:
        expected = OpExpectation(check, reference, sample, returned, sample.upstream.given)
        expected = as_promised(check, expected, {}, is_own_reference=reference.is_the_subject)
        tensors |= right_values(script, expected, output)
    has_script = not check.traits.framework and check.backend in vocabulary.BACKENDS
    if failure.probe in WRITERS:
        repro = ProbeScript(script, op, subject, sample, output, tensors)
        WRITERS[failure.probe](repro)
        return Captured(None if repro.needs_whole_check else inputs, tensors, script.text() if has_script else None)
    text = op_script(script, op, subject, sample, output, tensors) if has_script else None
    # Where rounding is random, a sample on its own would meet other random numbers than it did within the check.
    needs_whole_check = script.judges_all_elements or check.stochastic or sample.where.example is not None
    return Captured(None if needs_whole_check or rests_on_others else inputs, tensors, text)


def _failing_sample(check: CaseCheck, schedule: Schedule, failure: Failure) -> Sample | None:
    if (example := Where.from_coordinates(failure.sample).example) is not None:
        return schedule.example(example - 1, torch_dtype(check.dtype))
    if failure.kind == "bias":
        return max((sample for sample in schedule.samples() if sample.where.typical), key=_shows_bias, default=None)
    within, alone = failure.sample.get("within"), failure.sample.get("alone")
    for sample in schedule.samples():
        if _is_at(replace(sample.where, within=within, alone=alone), failure):
            if alone is not None:
                return large_alone(sample, alone)
            return sample if within is None else scaled_within(sample, within)
    return None


def _shows_bias(sample: Sample) -> int:
    """Best is the largest sample that is still small."""
    elements = sum(tensor.numel() for tensor in sample.tensors.values())
    return elements if elements < 2**16 else -elements


def _output_of(failure: Failure, sample: Sample) -> OutputKey | None:
    """A result stores only the name, which no two of an op's outputs and gradients share."""
    if failure.output is None:
        return None
    if failure.kind in ("mutation", "overwrite"):
        return OutputKey(Role.INPUT, failure.output)
    gradients = {str(key): key for key in gradient_keys(sample, ())}
    return gradients.get(failure.output, output_key(failure.output))


def _of_optimizer(script: Script, protocol: CheckProtocol) -> Captured:
    check, failure = script.check, script.failure
    found = next((scenario for scenario in _scenarios(check, protocol) if _is_at(scenario.where, failure)), None)
    if found is None:
        return _NOTHING
    scenario = replace(found, steps=failure.sample.get("step", found.steps))
    inputs, tensors = stored.from_scenario(
        scenario, scenario.groups == tuple(group.args for group in check.case.params)
    )
    rule = rule_of(check)
    try:
        hyper = Hyper(check, scenario, None if rule is None else list(hyper_defaults(rule)), CallLog())
    except Exception:
        # The failure is that the optimizer cannot be built.
        return Captured(inputs, tensors, None)
    return Captured(inputs, tensors, optimizer_script(script, scenario, hyper, tensors))


def _scenarios(check: CaseCheck, protocol: CheckProtocol) -> Iterator[Scenario]:
    for point in grid.points(check.case, protocol.sizes):
        scenarios = Scenarios(check, point, protocol.layouts)
        yield from scenarios.main()
        if point.focus is None:
            yield from scenarios.special(protocol.scenarios)
