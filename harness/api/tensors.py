"""`harness.check`, `harness.assert_accurate` and `harness.check_optimizer`: one check, in the caller's process."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..checks.cases import run_case
from ..checks.op.from_python import DirectCall, run_call
from ..errors import CaseError, Problem, show
from ..inputs.nesting import named_tensors
from ..inputs.sample import FIRST_OUTPUT, Given
from ..numerics.formats import Format, dtype_name, has_fractions
from ..numerics.packing import FP4
from ..numerics.subclasses import is_encoded, values_of
from ..plan.check import CaseCheck, Check, result_names
from ..plan.execution import Execution
from ..results.result import Result
from ..spec import resolve, validate
from ..spec.case import Case, Settings, locate
from ..spec.fields import listed
from ..spec.option_text import parse_arguments
from ..spec.vocabulary import Comparison, float_dtype, split_instruction_sets
from ..subjects.op_run import named_outputs
from ..subjects.settings import settings as fixed_settings


def check(
    op: Callable[..., Any],
    *inputs: Any,
    reference: Callable[..., Any] | None = None,
    args: Mapping[str, Any] | None = None,
    backward: bool = True,
    grad: str | int | Sequence[str | int] | None = None,
    upstream: Tensor | Sequence[Tensor | None] | Mapping[str, Tensor | None] | None = None,
    backend: str = "eager",
    intermediates: str | Mapping[str, str] | None = None,
    summation: str = "usual",
    tolerance: str | Mapping[str, Any] | None = None,
    outputs: Sequence[str] | Mapping[str, Any] | None = None,
    mutates: str | int | Sequence[str | int] = (),
    scratch: str | int | Sequence[str | int] = (),
    padding: str = "any",
    batch_invariant: bool | str = False,
    known: Sequence[Mapping[str, Any]] = (),
    name: str | None = None,
    seed: int = 0,
    max_memory: str | float | None = None,
    reference_device: object = "auto",
) -> Result:
    """Judges `op(*inputs, **args)`, and its gradients, against `reference` (by default `op` itself) in float64.

    The tested dtype is the narrowest among the float tensors, and the device is theirs. Inputs are named after the
    parameters of `op`; `grad`, `mutates` and `scratch` take those names, or positions. `grad` says which inputs and
    parameters get a gradient, if not every float one. `upstream` is the gradient that flows into the output, or one for
    each output, in place of drawn ones. The other arguments are keys of a case.
    The tensors are copied, with their strides and the memory that they share, and never changed. Where they are too
    large to be judged whole within `max_memory`, some of their rows are. That limit is 4 GiB by default, and rises
    to half of a GPU's free memory if it is too low even for that. The reference of large tensors runs on their device
    if that has float64, unless `reference_device` names another.
    """
    keywords = dict(args or {})
    labels = _input_names(op, len(inputs), keywords)
    positional = dict(zip(labels, inputs, strict=True))
    given = {}
    for label, value in (positional | keywords).items():
        if isinstance(value, Tensor) and not is_encoded(value):
            given[label] = Given(value, keyword=label in keywords)
        elif inside := named_tensors(label, value):
            given[label] = Given(list(inside.values()), keyword=label in keywords, container=value)
    in_fp4 = [label for label, one in given.items() if isinstance(one.value, Tensor) and one.value.dtype == FP4]
    for label in in_fp4:
        given[label] = given[label]._replace(value=listed(given[label].value)[0].view(torch.uint8))
    optional = {"intermediates": intermediates, "tolerance": tolerance, "outputs": outputs}
    settings = Settings(
        name=name or _name_of(op),
        backward=backward,
        backend=backend,
        summation=summation,
        mutates=_named(mutates, labels),
        scratch=_named(scratch, labels),
        padding=padding,
        batch_invariant=batch_invariant,
        known=known,
        **{key: value for key, value in optional.items() if value is not None},
    )
    problems = validate.settings_problems(settings, list(given))
    if isinstance(grad, bool):
        problems.append(Problem("name the inputs that get a gradient; for none, write backward=False", ("grad",)))
    for key, code in (("op", op), ("reference", op if reference is None else reference)):
        if not (callable(code) or isinstance(code, str)):
            problems.append(Problem(f"expected a function or a module, got {show(code)}", (key,)))
    if problems:
        raise CaseError(problem.under(settings.name) for problem in problems)
    chosen = None if grad is None else _named(grad, labels)
    call = DirectCall(op, reference, positional, keywords, given, in_fp4, chosen, _by_output(upstream, settings))
    tensors = [*call.tensors, *call.encoded.values()]
    if isinstance(op, torch.nn.Module):
        tensors += op.parameters()
    tensors = tensors or _like_the_results(settings, op, inputs, keywords)
    planned = Check(settings, _tested_dtype(settings, tensors), _device(tensors), settings.backend, seed=seed)
    options = parse_arguments(max_memory=max_memory, reference_device=reference_device)
    is_default = max_memory is None
    how = Execution(max_memory=options.max_memory, may_take_more=is_default, reference_device=options.reference_device)
    return run_call(planned, call, how)


def assert_accurate(op: Callable[..., Any], *inputs: Any, **keywords: Any) -> Result:
    """Like `check`, but raises AssertionError unless the result is `passed` or `known`.

    An inconclusive or skipped check raises too, since it has shown nothing.
    """
    __tracebackhide__ = True
    result = check(op, *inputs, **keywords)
    if not result:
        raise AssertionError(str(result))
    return result


def check_optimizer(
    factory: Callable[..., Any],
    *,
    reference: str | Mapping[str, Any] | Callable[..., Any] | None = None,
    dtype: object = "fp32",
    device: object = "cpu",
    against_cpu: bool = False,
    reference_device: object = "auto",
    depth: str = "standard",
    seed: int = 0,
    name: str | None = None,
    **keys: Any,
) -> Result:
    """Judges an optimizer step by step, in one dtype on one device, against `reference` in float64.

    `factory` is an optimizer class, or a function from parameters to an optimizer. `reference` is a built-in rule's
    name, `{"rule": name, **options}`, or a function. With `against_cpu`, the device is compared with the CPU instead.
    The reference of large parameters runs on that device if it has float64, unless `reference_device` names another.
    Other keywords are the keys of a case file, such as `args`, `intermediates` and `params`.
    """
    case = Case(name=name or _name_of(factory), optimizer=factory, reference=reference, **keys)
    options = parse_arguments(dtype=dtype, device=device, depth=depth, seed=seed, reference_device=reference_device)
    devices, instruction_sets = split_instruction_sets(options.device)
    if instruction_sets:
        raise CaseError([Problem(f"{instruction_sets[0]} needs a process of its own, so use run", (case.name,))])
    if len(options.dtype) != 1 or len(devices) != 1 or (against_cpu and devices == ["cpu"]) or case.variants:
        message = "this makes one check: give one dtype, one device (not cpu, against_cpu) and no variants, or use run"
        raise CaseError([Problem(message, (case.name,))])
    if problems := validate.problems(case, max_memory=2**63):
        raise CaseError(locate(case, problem) for problem in problems)
    comparison = Comparison.DEVICE if against_cpu else Comparison.PRECISION
    planned = CaseCheck(case, options.dtype[0], devices[0], case.backend, comparison, seed, depth=options.depth)
    return run_case(planned, Execution(reference_device=options.reference_device))


def _named(inputs: str | int | Sequence[str | int], labels: Sequence[str]) -> list[str]:
    return [labels[item] if item in range(len(labels)) else str(item) for item in listed(inputs)]


def _by_output(upstream: Any, settings: Settings) -> dict[str, Tensor] | None:
    """Its parts are named as the op's results are."""
    if upstream is None:
        return None
    if isinstance(upstream, Tensor):
        return {FIRST_OUTPUT: values_of(upstream)}
    if not isinstance(upstream, Mapping | list | tuple) or not named_tensors("", upstream):
        problem = Problem(f"expected a tensor, or a list or a mapping of them, got {show(upstream)}", ("upstream",))
        raise CaseError([problem.under(settings.name)])
    if isinstance(upstream, list | tuple) and len(upstream) == 1:
        return _by_output(upstream[0], settings)
    names = [] if isinstance(upstream, Mapping) else result_names(settings)[: len(upstream)]
    return named_outputs(upstream, names if len(names) in (1, len(upstream)) else (), (), torch.float64)


def _name_of(subject: Callable[..., Any]) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "", getattr(subject, "__name__", type(subject).__name__)) or "subject"


def _input_names(op: Callable[..., Any], count: int, taken: Collection[str]) -> list[str]:
    """After the parameters of `op`, as far as it names them."""
    found = resolve.positional(op.forward if isinstance(op, torch.nn.Module) else op)
    names = [one.name for one in found if one.name.isascii()]
    labels: list[str] = []
    for position in range(count):
        label = names[position] if position < len(names) else f"input{position or ''}"
        while label in labels or label in taken:
            label += "_"
        labels.append(label)
    return labels


def _like_the_results(settings: Settings, op: Any, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> list[Tensor]:
    """A factory takes no tensor, so its dtype argument and its results say what is tested, and where."""
    asked = [torch.empty(0, dtype=value) for value in (*inputs, *keywords.values()) if isinstance(value, torch.dtype)]
    try:
        with fixed_settings("cpu"):
            results = list(named_tensors("", op(*inputs, **keywords)).values())
    except Exception:
        # The check meets this exception too, and reports it.
        return asked
    if not results:
        raise CaseError([Problem("give at least one tensor, or an op that makes one", (settings.name,))])
    return [result.new_empty(0, dtype=asked[0].dtype if asked else None) for result in results]


def _tested_dtype(settings: Settings, tensors: Sequence[Tensor]) -> str:
    if any(tensor.layout != torch.strided or tensor.is_meta for tensor in tensors):
        raise CaseError([Problem("sparse and meta tensors cannot be checked", (settings.name,))])
    if any(tensor.dtype == FP4 for tensor in tensors):
        raise CaseError([Problem("an fp4 tensor must be an argument of its own", (settings.name,))])
    floats = [tensor.dtype.to_real() for tensor in tensors if has_fractions(tensor)]
    floats = [dtype for dtype in floats if not Format.of(dtype).is_scale]
    # Beside 16-bit tensors, fp8 is for storage, and the arithmetic is theirs.
    floats = [dtype for dtype in floats if dtype.itemsize == 2] or floats
    try:
        return float_dtype(dtype_name(max(floats, key=lambda dtype: Format.of(dtype).eps, default=torch.float32)))
    except ValueError as error:
        raise CaseError([Problem(str(error), (settings.name,))]) from None


def _device(tensors: Sequence[Tensor]) -> str:
    return next((str(tensor.device) for tensor in tensors if tensor.device.type != "cpu"), "cpu")
