"""The `repro.py` of an op or a module."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...checks.common.arguments import arguments
from ...checks.op.calling import Caller, Op
from ...inputs.sample import Sample
from ...inputs.where import upstream_name
from ...numerics.formats import torch_dtype
from ...plan.outputs import OutputKey, Role, result_names
from ...spec.fields import listed
from ...spec.layouts import layout_of
from ...spec.vocabulary import device_type
from ...subjects.outputs import RETURNED
from .all_elements import assert_all_right
from .script import Script
from .stored import UPSTREAM_PREFIX


class _Code(str):
    """Shows as itself inside the repr of a list."""

    __repr__ = str.__str__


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
    _call(script, subject, sample)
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
    if output.is_gradient:
        add(f"leaf = leaves[{output.path!r}]")
        add("grad = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense()")
    got = "grad" if output.is_gradient else _output(script, sample, output.path)
    if script.judges_all_elements:
        assert_all_right(script, got, first_line, tensors)
    else:
        script.assert_right(got)
    return script.text()


def _backward(script: Script, sample: Sample, failing: OutputKey | None) -> None:
    add, outputs, incoming = script.lines.append, [], []
    for key, values in sample.upstream.given.items():
        outputs.append(_output(script, sample, key.path))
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
    for name in sample.signature.mutable:
        if name in gradients:
            add(f"t[{name!r}] = t[{name!r}].clone()")


def _call(script: Script, subject: Caller, sample: Sample) -> None:
    check, case, add = script.check, script.check.case, script.lines.append
    inputs = sample.signature.inputs({name: _Code(f"t[{name!r}]") for name in sample.tensors})
    args, kwargs = subject.arguments(sample, inputs)
    function = script.name(check.subject)
    if check.kind == "module":
        init = arguments({} if case.init is None else case.init, sample.names)
        add(f"module = {function}({written([], init) if isinstance(init, dict) else written(listed(init), {})})")
        function = f"module.train({case.train})"
    if check.kind == "module" or sample.signature.state:
        state = _Code(f"{{name: t[name] for name in {list(sample.signature.state)}}}")
        args, kwargs = [_Code(function), state, tuple(args), kwargs], {}
        function = "torch.func.functional_call"
    add(f"op = torch.compile({function}, fullgraph=True)" if check.backend == "compile" else f"op = {function}")
    call = f"result = op({written(args, kwargs)})"
    if check.traits.mixes_precision:
        call = f"with torch.autocast({device_type(check.device)!r}, {torch_dtype(check.dtype)}):\n    {call}"
    add(call)


def written(args: list[Any], kwargs: Mapping[str, Any]) -> str:
    """The arguments of a call."""
    named = [f"{key}={value!r}" if key.isidentifier() else f"**{ {key: value} }" for key, value in kwargs.items()]
    return ", ".join([*map(repr, args), *named])


def _output(script: Script, sample: Sample, name: str) -> str:
    """An expression for the output of that name."""
    if name in sample.signature.mutable:
        return f"t[{name!r}]"
    declared = result_names(script.check.case)
    top, *rest = name.removeprefix(RETURNED).split(".")
    inner = "".join(f"[{int(key) if key.isdecimal() else key!r}]" for key in rest)
    if top == "out" and len(declared) < 2:
        return f"result{inner}"
    # Only running it would tell whether it returns a tuple, a mapping or a dataclass.
    by_position = f"dict(zip({declared}, result))" if len(declared) > 1 else f"{{{top!r}: result}}"
    line = f"named = {by_position} if isinstance(result, (tuple, list, torch.Tensor)) else result"
    if not any(other.startswith("named = ") for other in script.lines):
        script.lines += [line, "named = named if isinstance(named, dict) else vars(named)"]
    return f"named[{top!r}]{inner}"
