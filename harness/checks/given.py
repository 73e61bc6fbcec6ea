"""`harness.check`, `harness.assert_accurate` and `harness.check_optimizer`: one check, in the caller's process."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import resolve
from ..inputs import layouts
from ..inputs.sample import Sample, Where
from ..inputs.schedule import assemble, keys_of
from ..options import parse_options
from ..oracle.formats import dtype_name
from ..plan import Check
from ..results import Result
from ..spec import validate
from ..spec.case import Case, locate
from ..spec.errors import CaseError, Problem
from ..spec.fields import listed
from ..spec.vocabulary import float_dtype
from .calling import Verbatim
from .context import Context
from .execute import execute, execute_with
from .op import OpCheck

Values = dict[str, Tensor | list[Tensor]]


def check(
    op: Callable[..., Any],
    *inputs: Any,
    reference: Callable[..., Any] | None = None,
    args: Mapping[str, Any] | None = None,
    backward: bool = True,
    backend: str = "eager",
    intermediates: str | Mapping[str, str] | None = None,
    summation: str = "usual",
    tolerance: str | Mapping[str, Any] | None = None,
    outputs: Sequence[str] | Mapping[str, Any] | None = None,
    mutates: str | int | Sequence[str | int] = (),
    known: Sequence[Mapping[str, Any]] = (),
    name: str | None = None,
    seed: int = 0,
) -> Result:
    """Judges `op(*inputs, **args)`, and its gradients, against `reference` (by default `op` itself) in float64.

    The tested dtype is the narrowest among the float tensors, and the device is theirs. Inputs are named after the
    parameters of `op`; `mutates` takes those names, or positions. The other arguments are the keys of a case file.
    The tensors are copied, with their strides, and never changed.
    """
    labels = _input_names(op, len(inputs))
    given = {**dict(zip(labels, inputs, strict=True)), **(args or {})}
    values: Values = {key: _tensors(value) for key, value in given.items() if _holds_tensors(value)}
    optional = {"intermediates": intermediates, "tolerance": tolerance, "outputs": outputs, "reference": reference}
    case = Case(
        name=name or _name_of(op),
        op=op,
        inputs={key: {"shape": (), "keyword": key not in labels} for key in values},
        call=[label if label in values else Verbatim(given[label]) for label in labels] or None,
        args={key: Verbatim(value) for key, value in (args or {}).items() if key not in values},
        backward=backward,
        backend=backend,
        summation=summation,
        mutates=[labels[item] if item in range(len(labels)) else str(item) for item in listed(mutates)],
        known=known,
        **{key: value for key, value in optional.items() if value is not None},
    )
    if not values:
        raise CaseError([Problem("give at least one tensor", (case.name,))])
    _validate(case)
    tensors = [tensor for value in values.values() for tensor in listed(value)]
    tensors += op.parameters() if isinstance(op, torch.nn.Module) else ()
    planned = Check(case, None, _tested_dtype(case, tensors), _device(tensors), "precision", seed=seed)

    def body(context: Context) -> None:
        op_check = OpCheck(context)
        op_check.run_samples(_samples(planned, values, op_check.subject.module({})))

    return execute_with(planned, body)


def assert_accurate(op: Callable[..., Any], *inputs: Any, **keywords: Any) -> Result:
    """Like `check`, but raises AssertionError unless the result is `passed` or `known`.

    An inconclusive or skipped check raises too, since it has shown nothing.
    """
    __tracebackhide__ = True
    result = check(op, *inputs, **keywords)
    if result.status not in ("passed", "known"):
        raise AssertionError(str(result))
    return result


def check_optimizer(
    factory: Callable[..., Any],
    *,
    reference: str | Mapping[str, Any] | Callable[..., Any] | None = None,
    dtype: object = "fp32",
    device: object = "cpu",
    against_cpu: bool = False,
    depth: str = "standard",
    seed: int = 0,
    name: str | None = None,
    **keys: Any,
) -> Result:
    """Judges an optimizer step by step, in one dtype on one device, against `reference` in float64.

    `factory` is an optimizer class, or a function from parameters to an optimizer. `reference` is a built-in rule's
    name, `{"rule": name, **options}`, or a function. With `against_cpu`, the device is compared with the CPU instead.
    Other keywords are the keys of a case file, such as `args`, `intermediates` and `params`.
    """
    case = Case(name=name or _name_of(factory), optimizer=factory, reference=reference, **keys)
    options = parse_options(dtype=dtype, device=device, depth=depth, seed=seed)
    if (
        len(options.dtype) != 1
        or len(options.device) != 1
        or (against_cpu and options.device == ("cpu",))
        or case.variants
    ):
        message = "this makes one check: give one dtype, one device (not cpu, against_cpu) and no variants, or use run"
        raise CaseError([Problem(message, (case.name,))])
    _validate(case)
    comparison = "device" if against_cpu else "precision"
    return execute(Check(case, None, options.dtype[0], options.device[0], comparison, options.depth, seed))[0]


def _name_of(subject: Callable[..., Any]) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "", getattr(subject, "__name__", type(subject).__name__)) or "subject"


def _validate(case: Case) -> None:
    if problems := validate.problems(case, max_memory=2**63):
        raise CaseError(locate(case, problem) for problem in problems)


def _holds_tensors(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return bool(items) and all(isinstance(item, Tensor) for item in items)


def _tensors(value: Any) -> Tensor | list[Tensor]:
    return value if isinstance(value, Tensor) else list(value)


def _input_names(op: Callable[..., Any], count: int) -> list[str]:
    found = resolve.parameters(op.forward if isinstance(op, torch.nn.Module) else op).values()
    names = [p.name for p in found if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) and p.name.isascii()]
    return [names[at] if at < len(names) else "input" if at == 0 else f"input{at}" for at in range(count)]


def _tested_dtype(case: Case, tensors: Sequence[Tensor]) -> str:
    if any(tensor.is_complex() or tensor.layout != torch.strided or tensor.is_meta for tensor in tensors):
        raise CaseError([Problem("complex, sparse and meta tensors cannot be checked", (case.name,))])
    floats = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    # Beside 16-bit tensors, fp8 is for storage, and the arithmetic is theirs.
    floats = [dtype for dtype in floats if dtype.itemsize == 2] or floats
    try:
        return float_dtype(dtype_name(max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)))
    except ValueError as error:
        raise CaseError([Problem(str(error), (case.name,))]) from None


def _device(tensors: Sequence[Tensor]) -> str:
    return next((str(tensor.device) for tensor in tensors if tensor.device.type != "cpu"), "cpu")


def _samples(planned: Check, values: Values, module: torch.nn.Module | None) -> Iterator[Sample]:
    """The given tensors, once with upstream gradients of both signs and once with gradients that share a sign."""

    def copy(tensor: Tensor) -> Tensor:
        return tensor.detach().cpu().clone(memory_format=torch.contiguous_format)

    copies: Values = {key: copy(v) if isinstance(v, Tensor) else [copy(t) for t in v] for key, v in values.items()}
    where = Where({"values": "given"}, typical=True, ordinary=True)
    sample = assemble(planned, where, {}, planned.case.inputs, copies, module, lambda name, tensor, _: copy(tensor))
    strides = {
        key: layouts.like(tensor)
        for name, slot in sample.slots.items()
        for key, tensor in zip(keys_of(slot), listed(values[name]), strict=True)
    }
    sample = replace(sample, layouts=strides)
    if not sample.gradients:
        yield sample
        return
    for suite in ("normal", "positive"):
        at = replace(where, coordinates={"values": "given", "upstream": suite})
        yield replace(sample, where=at, upstream=suite, identity=(suite,), repeats_forward=suite != "normal")
