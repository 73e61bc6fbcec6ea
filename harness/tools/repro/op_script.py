"""The `repro.py` of an op or a module."""

import math
import textwrap
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor

from ...checks.op.calling import Caller, Op
from ...checks.op.case import CaseCaller
from ...checks.op.reference import OpExpectation
from ...checks.result.summary import LEAN, SCATTER
from ...inputs.sample import Sample, upstream_name
from ...numerics.formats import Format, torch_dtype
from ...numerics.spacing import rounded, ulp
from ...oracle.branches import stride_for
from ...plan.check import OutputKey, Role, result_names
from ...spec.fields import listed
from ...spec.layouts import layout_of
from ...spec.sources import is_library_name
from ...spec.vocabulary import device_type
from ...subjects.op_run import RETURNED
from ...verdict.means import BIAS_LIMIT, MEAN_SHARE_LIMIT, STOCHASTIC_LIMIT
from ...verdict.ratios import is_tight
from ...verdict.statistics import BRANCH, CLIP, GAIN, LEAST_SLICE, RMS, SLICE, branches_of
from .quantised_script import assert_quantised
from .script import Script, is_name
from .stored import UPSTREAM_PREFIX

# No input can have such a name.
_WANT, _BOUND, _ULP, _SIGMA = "right/want", "right/bound", "right/ulp", "right/sigma"
_BRANCHES, _LIMITS = "right/branches", "right/limits"
_STATISTICS = (RMS, SLICE, GAIN, BRANCH)
# Over so many roundings, chance moves a mean by less than a seventh of the limit for stochastic rounding.
_ROUNDINGS, _LEAST_RUNS = 2**14, 16


class _Code(str):
    """Shows as itself inside the repr of a list."""

    __repr__ = str.__str__

    def view(self, dtype: torch.dtype) -> "_Code":
        return _Code(f"{self}.view({dtype})")


def op_script(
    script: Script, op: Op, subject: Caller, sample: Sample, output: OutputKey | None, tensors: Mapping[str, Tensor]
) -> str:
    """`output` is the one that fails."""
    add = script.lines.append
    # Only a failure of a forward output shows that the backward has no part in it.
    has_backward = bool(sample.upstream.given) and (output is None or output.role is not Role.OUTPUT)
    script.define({name: t for name, t in tensors.items() if has_backward or not name.startswith(UPSTREAM_PREFIX)})
    first_line = len(script.lines)
    _prepare_inputs(script, op, sample)
    write_call(script, subject, sample)
    if has_backward:
        _backward(script, sample, output)
    if output is None:
        return script.text()
    if output.role is Role.INPUT:
        if output.path in sample.tensors:
            script.assert_right(f"t[{output.path!r}]", sample.tensors[output.path])
        else:
            add("assert all(map(torch.equal, incoming, before)), 'the backward wrote to its upstream gradient'")
        return script.text()
    if not output.is_gradient and script.check.output(output).quantisation:
        assert_quantised(script, output)
        return script.text()
    if output.is_gradient:
        add(f"leaf = leaves[{output.path!r}]")
        add("grad = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense()")
    got = "grad" if output.is_gradient else output_expression(script, sample, output.path)
    if script.judges_all_elements:
        assert_all_right(script, got, first_line, tensors)
    else:
        script.assert_right(got)
    return script.text()


def _backward(script: Script, sample: Sample, failing: OutputKey | None) -> None:
    add, outputs, incoming = script.lines.append, [], []
    for key, values in sample.upstream.given.items():
        outputs.append(output_expression(script, sample, key.path))
        stored = f"t[{UPSTREAM_PREFIX + key.path!r}]"
        incoming.append(script.laid_out(stored, values, layout_of(sample.upstream.layout, values.shape)))
    add(f"outputs, incoming = [{', '.join(outputs)}], [{', '.join(incoming)}]")
    if failing == OutputKey(Role.INPUT, upstream_name(sample.signature.slots)):
        add("before = [upstream.clone() for upstream in incoming]")
    add("pairs = [(out, upstream) for out, upstream in zip(outputs, incoming) if out.requires_grad]")
    add("if pairs:\n    torch.autograd.backward(*zip(*pairs))")


def _prepare_inputs(script: Script, op: Op, sample: Sample) -> None:
    check, failure, add = script.check, script.failure, script.lines.append
    widened = op.in_tested_dtype(sample, torch_dtype(check.dtype)) if check.traits.mixes_precision else []
    for name, values in sample.tensors.items():
        given = f"t[{name!r}].float()" if name in widened else f"t[{name!r}]"
        is_guarded = (failure.output, failure.kind) == (name, "overwrite")
        placed = script.laid_out(given, values, sample.layouts.get(name), guarded=is_guarded)
        if placed != f"t[{name!r}]":
            add(f"t[{name!r}] = {placed}")
        if (failure.output, failure.kind) == (name, "mutation"):
            add(f"before = t[{name!r}].clone()")
    # Even a forward may take another kernel when a gradient is wanted.
    if gradients := list(sample.signature.gradients):
        add(f"leaves = {{name: t[name].requires_grad_() for name in {gradients}}}")
    for name in sample.signature.writable:
        if name in gradients:
            add(f"t[{name!r}] = t[{name!r}].clone()")


def write_call(script: Script, subject: Caller, sample: Sample) -> None:
    check, case, add = script.check, script.check.case, script.lines.append
    inputs = sample.signature.inputs({name: _Code(f"t[{name!r}]") for name in sample.tensors})
    args, kwargs = subject.arguments(sample, subject.encodings.for_subject(inputs))
    function = script.name(check.subject)
    if check.kind == "module":
        init = cast(CaseCaller, subject).init(sample.names)
        if sample.encoded_state:
            add("torch.manual_seed(0)  # the module keeps its own quantised weights")
        add(f"module = {function}({written([], init) if isinstance(init, dict) else written(listed(init), {})})")
        function = f"module.train({case.train})"
    if check.kind == "module" or sample.signature.state:
        state = _Code(f"{{name: t[name] for name in {list(sample.signature.state)}}}")
        args, kwargs = [_Code(function), state, tuple(args), kwargs], {}
        function = "torch.func.functional_call"
    add(f"op = torch.compile({function}, fullgraph=True)" if check.backend == "compile" else f"op = {function}")
    if sample.signature.gradients and not is_library_name(check.subject):
        add("torch.set_grad_enabled(True)  # whatever the import has set")
    call = f"result = op({written(args, kwargs)})"
    if check.traits.mixes_precision:
        call = f"with torch.autocast({device_type(check.device)!r}, {torch_dtype(check.dtype)}):\n    {call}"
    if script.seed is not None:
        call = f"{script.seeding(script.seed)}\n{call}"
    add(call)


def written(args: list[Any], kwargs: Mapping[str, Any]) -> str:
    """The arguments of a call."""
    named = [f"{key}={value!r}" if is_name(key) else f"**{ {key: value} }" for key, value in kwargs.items()]
    return ", ".join([*map(repr, args), *named])


def output_expression(script: Script, sample: Sample, name: str) -> str:
    """An expression for the output of that name."""
    if name in sample.signature.mutable:
        return f"t[{name!r}]"
    declared = result_names(script.check.case)
    top, *rest = name.removeprefix(RETURNED).split(".")
    if top == "out" and len(declared) < 2:
        return _part(script, "result", rest)
    # Only running it would tell whether it returns a tuple, a mapping or a dataclass.
    by_position = f"dict(zip({declared}, result))" if len(declared) > 1 else f"{{{top!r}: result}}"
    line = f"named = {by_position} if isinstance(result, (tuple, list, torch.Tensor)) else result"
    if not any(other.startswith("named = ") for other in script.lines):
        script.lines += [line, "named = named if isinstance(named, dict) else vars(named)"]
    return _part(script, f"named[{top!r}]", rest)


def _part(script: Script, expression: str, path: list[str]) -> str:
    """A name in the path may be a key or an attribute."""
    for key in path:
        if key.isdecimal():
            expression = f"{expression}[{int(key)}]"
        else:
            script.imports.add("from collections.abc import Mapping")
            expression = f"(held if isinstance(held := {expression}, Mapping) else vars(held))[{key!r}]"
    return expression


def right_values(script: Script, expected: OpExpectation, output: OutputKey) -> dict[str, Tensor]:
    """The reference, its ulps and its bound, which is NaN for the elements that do not count."""
    failure, values = script.failure, expected.values[output].cpu()
    fmt = Format.of(script.dtype_of(output))
    if failure.pooled in _STATISTICS:
        sigma = expected.spreads[output].sigma.to("cpu", torch.float64, copy=True)
        tensors = {_WANT: values.reshape(expected.outputs[output].shape).clone(), _SIGMA: sigma}
        if failure.pooled == BRANCH and (branches := branches_of(output, expected)) is not None:
            tensors |= {_BRANCHES: branches.rows.cpu(), _LIMITS: branches.limits.cpu()}
        return tensors
    level = {LEAN: "fp32", SCATTER: "low"}.get(str(failure.pooled), script.check.promise(output))
    bound = expected.bound(output, "fp32" if failure.kind == "bias" else level).cpu().double()
    sizes, gaps = values.abs(), ulp(values, fmt)
    counts = (sizes <= fmt.max) & bound.isfinite()
    if failure.kind == "bias":
        counts &= (sizes >= fmt.tiny) & (bound < gaps / 16) & (rounded(values, fmt) != values)
    elif failure.pooled:
        counts &= is_tight(bound, sizes, expected.extent(output).rms).bool() & (bound > 0)
    shape = tuple(expected.outputs[output].shape)
    # A complex output has two values for each element.
    shape = (*shape, 2) if expected.outputs[output].is_complex() else shape
    tensors = {_WANT: values.clone(), _BOUND: torch.where(counts, bound, math.nan), _ULP: gaps}
    return {name: tensor.view(shape) for name, tensor in tensors.items()}


def assert_all_right(script: Script, got: str, first_line: int, tensors: Mapping[str, Tensor]) -> None:
    """For a failure that no one element shows: a mean, or a fault in random rounding.

    `got` is an expression for the output, which the lines from `first_line` on compute.
    """
    failure, add = script.failure, script.lines.append
    add(f"got = {got}.detach()")
    if failure.pooled in _STATISTICS:
        return _assert_statistic(script, tensors)
    if script.check.stochastic:
        counted = max(1, int(tensors[_BOUND].isfinite().sum()))
        _repeat(script, first_line, max(_LEAST_RUNS, _ROUNDINGS // counted))
    add("got = torch.view_as_real(got) if got.is_complex() else got")
    add(f"want, bound, ulp = t[{_WANT!r}], t[{_BOUND!r}], t[{_ULP!r}]")
    add("error = torch.where(bound.isnan(), nan, got.double() - want)")
    if failure.kind == "bias":
        add("ulps = (error / ulp).clamp(-2, 2)")
        add("bias = (ulps * want.sign()).nanmean().item()")
        limit = STOCHASTIC_LIMIT if script.check.stochastic else BIAS_LIMIT
        add(f'assert abs(bias) <= {limit}, f"the mean error is {{bias:+.2f}} ulp"')
        if script.check.stochastic:
            add("bias = (ulps * ((want / ulp).round() - want / ulp).sign()).nanmean().item()")
            add(f'assert abs(bias) <= {limit}, f"it leans by {{bias:+.2f}} ulp towards the nearer neighbour"')
    elif failure.pooled:
        sign = " * (error * want).sign()" if failure.pooled == LEAN else ""
        add(f"share = ((error.abs() - ulp / 2).clamp(min=0){sign} / bound).nanmean().item()")
        add(f'assert abs(share) <= {MEAN_SHARE_LIMIT}, f"the mean error is {{share:.2f}} of the bound"')
    else:
        add("wrong = (error.abs() > bound + ulp) | (got.isnan() & ~bound.isnan())")
        add('assert not wrong.any(), f"{wrong.sum()} results are more than one ulp outside the bound"')


def _repeat(script: Script, first_line: int, runs: int) -> None:
    once = textwrap.indent("\n".join(script.lines[first_line:]), "    ")
    script.lines[first_line:] = [
        "# The rounding is random, so one run says too little.",
        "saved, runs = t, []",
        f"for _ in range({runs}):",
        "    t = {name: values.clone() for name, values in saved.items()}",
        once,
        "    runs.append(got)",
        "got = torch.stack(runs)",
    ]


def _assert_statistic(script: Script, tensors: Mapping[str, Tensor]) -> None:
    failure, add = script.failure, script.lines.append
    add("# sigma is the standard deviation of a correct kernel's error in each element.")
    add(f"want, sigma = t[{_WANT!r}], t[{_SIGMA!r}]")
    add(f"z = ((got.double() - want) / sigma).nan_to_num(0, 0, 0).clamp(-{CLIP}, {CLIP})")
    if failure.pooled == BRANCH:
        add("# Each row gives the factor on one matmul of the reference that best explains the error, less 1.")
        add(f"gains = t[{_BRANCHES!r}] @ z.flatten()[::{stride_for(tensors[_WANT].numel())}]")
        add(f'assert (gains.abs() <= t[{_LIMITS!r}]).all(), f"the matmuls are too large by {{gains}}"')
        return
    if failure.pooled == GAIN:
        add("weights = (want / sigma).nan_to_num(0, 0, 0)")
        add("score = ((z * weights).sum() / weights.square().sum()).item()")
    elif failure.pooled == RMS:
        add("score = z.square().mean().sqrt().item()")
    else:
        add("slices = [z.movedim(dim, 0).reshape(length, -1) for dim, length in enumerate(z.shape)]")
        add(f"score = max(s.square().mean(1).sqrt().max().item() for s in slices if s.shape[1] >= {LEAST_SLICE})")
    add(f'assert abs(score) <= {failure.allowed!r}, f"the {failure.pooled} of the error is {{score:.3g}}"')
