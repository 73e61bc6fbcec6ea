"""The `repro.py` of an op or a module."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...inputs.layouts import LAYOUTS
from ...inputs.sample import Sample
from ...inputs.schedule import keys_of
from ...oracle.formats import torch_dtype
from ...plan import is_within
from ...spec.fields import listed
from ...spec.vocabulary import device_type
from ..calling import arguments
from .script import Script


class _Code(str):
    """Shows as itself inside the repr of a list."""

    __repr__ = str.__str__


def op_script(script: Script, sample: Sample, tensors: Mapping[str, Tensor]) -> str:
    failure, add = script.failure, script.lines.append
    output = failure.output or ""
    # Of a failure that names no output, nothing says whether the backward has a part in it.
    has_backward = bool(sample.given_upstream) and (is_within(output, "grad") or output in ("", *sample.tensors))
    script.define({name: t for name, t in tensors.items() if has_backward or not name.startswith("upstream/")})
    _prepare_inputs(script, sample)
    _call(script, sample)
    if has_backward:
        outputs, incoming = [], []
        for name, values in sample.given_upstream.items():
            layout = LAYOUTS[sample.upstream_layout](tuple(values.shape))
            outputs.append(_output(script, sample, name))
            incoming.append(script.laid_out(f"t['upstream/{name}']", values, layout))
        add(f"pairs = zip([{', '.join(outputs)}], [{', '.join(incoming)}])")
        add("pairs = [(out, upstream) for out, upstream in pairs if out.requires_grad]")
        add("torch.autograd.backward(*zip(*pairs)) if pairs else None")
    if is_within(output, "grad") and output[5:] in sample.gradients:
        add(f"leaf = leaves[{output[5:]!r}]")
        add("grad = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense()")
        script.assert_right("grad")
    elif failure.kind in ("mutation", "overwrite") and output in sample.tensors:
        script.assert_right(f"t[{output!r}]", sample.tensors[output])
    elif output:
        script.assert_right(_output(script, sample, output))
    return script.text()


def _prepare_inputs(script: Script, sample: Sample) -> None:
    check, failure, add = script.check, script.failure, script.lines.append
    own = {key for name, spec in check.case.inputs.items() if spec.dtype for key in keys_of(sample.slots[name])}
    for name, values in sample.tensors.items():
        widens = check.backend == "autocast" and values.dtype == torch_dtype(check.dtype) and name not in own
        is_watched = failure.output == name
        given = f"t[{name!r}]" + ".float()" * widens
        placed = script.laid_out(
            given, values, sample.layouts.get(name), guarded=is_watched and failure.kind == "overwrite"
        )
        if placed != f"t[{name!r}]":
            add(f"t[{name!r}] = {placed}")
        if is_watched and failure.kind == "mutation":
            add(f"before = t[{name!r}].clone()")
    # Even a forward may take another kernel when a gradient is wanted.
    if sample.gradients:
        add(f"leaves = {{name: t[name].requires_grad_() for name in {list(sample.gradients)}}}")
    for name in sample.mutable:
        if name in sample.gradients:
            add(f"t[{name!r}] = t[{name!r}].clone()")


def _call(script: Script, sample: Sample) -> None:
    check, case, add = script.check, script.check.case, script.lines.append
    inputs: dict[str, Any] = {
        name: _Code(f"t[{slot!r}]") if isinstance(slot, str) else [_Code(f"t[{key!r}]") for key in slot]
        for name, slot in sample.slots.items()
    }
    args = arguments(list(case.call or [name for name in inputs if name not in sample.keywords]), sample.names, inputs)
    kwargs = arguments({**case.args, **check.overrides.args, **sample.args}, sample.names)
    kwargs |= {name: inputs[name] for name in inputs if name in sample.keywords}
    function = script.name(check.subject)
    if check.kind == "module":
        init = arguments({} if case.init is None else case.init, sample.names)
        add(f"module = {function}({written([], init) if isinstance(init, dict) else written(listed(init), {})})")
        function = f"module.train({case.train})"
    if check.kind == "module" or sample.state:
        args, kwargs = (
            [_Code(function), _Code(f"{{name: t[name] for name in {list(sample.state)}}}"), tuple(args), kwargs],
            {},
        )
        function = "torch.func.functional_call"
    add(f"op = torch.compile({function}, fullgraph=True)" if check.backend == "compile" else f"op = {function}")
    is_autocast = check.backend == "autocast"
    if is_autocast:
        add(f"with torch.autocast({device_type(check.device)!r}, {torch_dtype(check.dtype)}):")
    add("    " * is_autocast + f"result = op({written(args, kwargs)})")


def written(args: list[Any], kwargs: Mapping[str, Any]) -> str:
    """The arguments of a call."""
    named = [f"{key}={value!r}" if key.isidentifier() else f"**{ {key: value} }" for key, value in kwargs.items()]
    return ", ".join([*map(repr, args), *named])


def _output(script: Script, sample: Sample, name: str) -> str:
    """An expression for the output of that name."""
    if name in sample.mutable:
        return f"t[{name!r}]"
    case = script.check.case
    declared = [key for key in case.outputs if "." not in key and key != "grad" and key not in case.mutates]
    top, *rest = name.split(".")
    inner = "".join(f"[{int(key) if key.isdecimal() else key!r}]" for key in rest)
    if top == "out" and len(declared) < 2:
        return f"result{inner}"
    # Only running it would tell whether it returns a tuple, a mapping or a dataclass.
    by_position = f"dict(zip({declared}, result))" if len(declared) > 1 else f"{{{top!r}: result}}"
    line = f"named = {by_position} if isinstance(result, (tuple, list, torch.Tensor)) else result"
    if not any(other.startswith("named = ") for other in script.lines):
        script.lines += [line, "named = named if isinstance(named, dict) else vars(named)"]
    return f"named[{top!r}]{inner}"
