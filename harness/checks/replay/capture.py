"""Makes the files of a saved failure. The inputs are drawn again, so this also works after a crash."""

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor

from ... import failures, resolve
from ...backends import settings
from ...backends.tape import Tape
from ...inputs.sample import Sample
from ...inputs.scenarios import Scenario, Scenarios
from ...inputs.schedule import Schedule
from ...inputs.upstream import takes_upstream, upstream_for
from ...oracle.formats import torch_dtype
from ...oracle.verdict import verified
from ...plan import Check, is_within
from ...results import Failure, Result, plain
from ...spec import grid, vocabulary
from ...spec.case import display_path, folder, source_file
from ..calling import Caller
from ..op_reference import OpExpectation, OpReference, work_at
from ..optimizer.hyper import Hyper
from ..optimizer.rule import hyper_defaults, rule_of
from . import stored
from .op_script import op_script
from .optimizer_script import optimizer_script
from .script import Script

# The files travel in a test report. A larger sample is drawn again by its seed.
_MOST_BYTES = 64 * 2**20


def try_capture(check: Check, result: Result, target: Path) -> dict[str, bytes]:
    """Nothing if the user's code raises here too. The verdict stands, and its command still runs the check again."""
    try:
        return capture(check, result, target)
    except (Exception, SystemExit):
        return {}


def capture(check: Check, result: Result, target: Path) -> dict[str, bytes]:
    """`target` is where the files will lie."""
    failure = (
        Failure(kind=str(result.kind), sample=result.sample) if result.sample else next(iter(result.failures), None)
    )
    data: dict[str, Any] | None = None
    tensors: dict[str, Tensor] = {}
    text = None
    if failure is not None:
        script = Script(check, result, failure, target)
        with resolve.importing_from(folder(check.case)), settings.settings(check.device), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            data, tensors, text = (_of_optimizer if check.kind == "optimizer" else _of_op)(script)
    if sum(tensor.nbytes for tensor in tensors.values()) > _MOST_BYTES:
        data, tensors, text = None, {}, None
    case_file = source_file(check.case) or Path()
    places = [Path(path).as_posix() for path in (os.path.relpath(case_file, target), display_path(case_file))]
    saved = failures.SavedFailure(files=places, depth=check.depth, seed=check.seed, result=result, inputs=data)
    files = {failures.DESCRIPTION: saved.to_json(indent=1).encode()}
    if tensors:
        files[failures.TENSORS] = save({name: tensor.contiguous().clone() for name, tensor in tensors.items()})
    return files | ({} if text is None else {failures.SCRIPT: text.encode()})


Captured = tuple[dict[str, Any] | None, dict[str, Tensor], str | None]


def _is_at(coordinates: Mapping[str, Any], place: Mapping[str, Any]) -> bool:
    """`place` may say more, such as the step."""
    own = plain(dict(coordinates))
    return all(place.get(key) == value for key, value in own.items()) and place.get("input") == own.get("input")


def _of_op(script: Script) -> Captured:
    check, failure = script.check, script.failure
    reference = OpReference(check)
    module_at = Caller(check, is_reference=False).module
    schedule = Schedule(check, module_at, lambda point: work_at(check, reference, module_at, point))
    sample: Sample | None
    if "example" in failure.sample:
        sample = schedule.example(failure.sample["example"] - 1, torch_dtype(check.dtype))
    elif failure.kind == "bias":
        sample = _showing_bias(schedule.samples())
    else:
        sample = next((s for s in schedule.samples() if _is_at(s.where.coordinates, failure.sample)), None)
    if sample is None:
        return None, {}, None
    is_forward_only = (sample.special and not is_within(failure.output or "", "grad")) or not check.traits.gradients
    sample = replace(sample, gradients=()) if is_forward_only else sample
    if "the reference" not in script.result.reason.partition(" raised")[0] or not script.result.sample:
        outputs = OpExpectation(check, reference, sample, script.returned, {}).outputs
        like = {
            name: out.to(script.dtype_of(name))
            for name, out in outputs.items()
            if name in takes_upstream(check, outputs)
        }
        sample = replace(sample, given_upstream=upstream_for(check, sample, like))
    data, tensors = stored.from_sample(sample)
    if is_mean := failure.kind == "bias" or failure.pooled:
        expected = OpExpectation(check, reference, sample, script.returned, sample.given_upstream)
        tensors |= _for_a_mean(expected, failure)
    text = (
        None
        if check.traits.framework or check.backend not in vocabulary.BACKENDS
        else op_script(script, sample, tensors)
    )
    return None if is_mean or "example" in failure.sample else data, tensors, text


def _for_a_mean(expected: OpExpectation, failure: Failure) -> dict[str, Tensor]:
    """The right values and, where the mean is a share of it, the bound: NaN for the elements that do not count."""
    name = str(failure.output)
    want = expected.outputs[name]
    if not failure.pooled or want.is_complex():
        return {"want": want}
    bound = expected.bound(name, "fp32" if failure.pooled == "lean" else "low")
    counted = np.where(verified(expected.values[name], bound) & (bound > 0), bound, np.nan)
    return {"want": want, "bound": torch.from_numpy(counted).view(want.shape)}


def _showing_bias(samples: Iterable[Sample]) -> Sample | None:
    """The largest ordinary sample that is still small."""
    sized = ((sum(t.numel() for t in s.tensors.values()), s) for s in samples if s.where.typical)
    return max(sized, key=lambda pair: pair[0] if pair[0] < 2**16 else -pair[0], default=(0, None))[1]


def _of_optimizer(script: Script) -> Captured:
    check, place = script.check, script.failure.sample
    found = next((scenario for scenario in _scenarios(check) if _is_at(scenario.where.coordinates, place)), None)
    if found is None:
        return None, {}, None
    scenario = replace(found, steps=place.get("step", found.steps))
    data, tensors = stored.from_scenario(scenario, scenario.groups == tuple(group.args for group in check.case.params))
    rule = rule_of(check)
    try:
        hyper = Hyper(check, scenario, None if rule is None else list(hyper_defaults(rule)), Tape())
    except Exception:
        # The failure is that the optimizer cannot be built.
        return data, tensors, None
    return data, tensors, optimizer_script(script, scenario, hyper, tensors)


def _scenarios(check: Check) -> Iterable[Scenario]:
    for point in grid.points(check.case, vocabulary.DEPTHS[check.depth].sizes):
        scenarios = Scenarios(check, point)
        yield from scenarios.main()
        if point.focus is None:
            yield from (*scenarios.special(), scenarios.resume())
