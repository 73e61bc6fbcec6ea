"""A subject with a fault planted in it, to see whether its check would notice."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from ..backends.op_run import OpRun
from ..backends.placed import Placed
from ..backends.stepping import OptimizerRun, Snapshot
from ..inputs.sample import Sample
from ..inputs.scenarios import Scenario
from ..oracle.formats import Format, flat_array, rounded_tensor
from .context import Context
from .op import OpCheck
from .op_subject import OpSubject
from .optimizer import OptimizerCheck
from .optimizer.bench import Bench
from .optimizer.hyper import Hyper
from .repeats import identical
from .shelf import Shelf
from .stages import Stop

Tensors = dict[str, Tensor]
# The gap above 1 in the next narrower format: of fp64, fp32, fp16, bf16 and fp8.
_NARROWER = {2.0**-52: 2.0**-23, 2.0**-23: 2.0**-10, 2.0**-10: 2.0**-7, 2.0**-7: 2.0**-3, 2.0**-3: 0.5, 0.25: 0.5}


def run_mutant(context: Context, name: str, shelf: Shelf | None) -> bool:
    """Runs the check until it fails. Says whether the fault changed any value."""

    def stop() -> None:
        raise Stop

    context.tally.on_failure = stop
    mutant = (_MutantBench if context.check.kind == "optimizer" else _MutantSubject)(context, name)
    try:
        if isinstance(mutant, Bench):
            OptimizerCheck(context, mutant).run()
        else:
            OpCheck(context, mutant).run(shelf)
    except Stop:
        return True
    return mutant.has_changed


def _each_float(change: Callable[[Tensor], Tensor]) -> Callable[[Mapping[str, Tensor]], Tensors]:
    """`change` works in float64, and its result is rounded once."""

    def changed(tensor: Tensor) -> Tensor:
        is_plain = tensor.is_floating_point() and tensor.numel()
        return rounded_tensor(change(tensor.double().clone()).numpy(), tensor.dtype) if is_plain else tensor

    return lambda tensors: {name: changed(tensor) for name, tensor in tensors.items()}


def _zeros(tensors: Mapping[str, Tensor]) -> Tensors:
    return {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}


def _without_last(values: Tensor) -> Tensor:
    values[(-1,) * values.dim()] = 0
    return values


def _outputs_without_last(tensors: Mapping[str, Tensor]) -> Tensors:
    others = {name: _without_last(t.clone()) for name, t in tensors.items() if t.numel() and not t.is_floating_point()}
    return _each_float(_without_last)(tensors) | others


def _scaled(tensors: Mapping[str, Tensor]) -> Tensors:
    """fp32 kernels may be some ulps off, so there it takes more."""

    def factor(tensor: Tensor) -> float:
        return 1 + (4 if tensor.itemsize <= 2 else 256) * torch.finfo(tensor.dtype).eps

    floats = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
    return {**tensors, **{name: (t.double() * factor(t)).to(t.dtype) for name, t in floats.items()}}


def _narrower(tensors: Mapping[str, Tensor]) -> Tensors:
    """With the precision of the next narrower format, and their own range."""

    def rounded(tensor: Tensor) -> Tensor:
        fmt = Format.of(tensor.dtype)
        values = replace(fmt, eps=_NARROWER[fmt.eps]).round(flat_array(tensor))
        return rounded_tensor(values.reshape(tensor.shape), tensor.dtype)

    return {name: rounded(tensor) if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}


def _truncated(precise: Tensor, like: Tensor) -> Tensor:
    if not like.is_floating_point() or like.itemsize > 2 or precise.shape != like.shape:
        return like
    values = flat_array(precise)
    gaps = torch.from_numpy(Format.of(like.dtype).ulp(values))
    return ((torch.from_numpy(values) / gaps).trunc() * gaps).view(like.shape).to(like.dtype)


def _as_if_contiguous(sample: Sample) -> Tensors:
    """What a kernel reads that takes only each input's pointer."""

    def read(name: str) -> Tensor:
        view = Placed(sample.tensors[name], sample.layouts.get(name), "cpu").tensor
        is_inside = 0 not in view.stride()
        return view.as_strided(view.shape, view.contiguous().stride()).clone() if is_inside else sample.tensors[name]

    return {name: read(name) for name in sample.tensors}


def _swapped(grads: Mapping[str, Tensor]) -> Tensors:
    names = list(grads)
    for at, first in enumerate(names):
        for second in names[at + 1 :]:
            if (grads[first].shape, grads[first].dtype) == (grads[second].shape, grads[second].dtype):
                return {**grads, first: grads[second], second: grads[first]}
    return dict(grads)


_ON_INPUTS: dict[str, Callable[[Sample], Tensors]] = {
    "last input element dropped": lambda sample: _each_float(_without_last)(sample.tensors),
    "computed one dtype lower": lambda sample: _narrower(sample.tensors),
    "strides ignored": _as_if_contiguous,
}
_ON_OUTPUTS = {
    "zeros": _zeros,
    "last element dropped": _outputs_without_last,
    "scaled by a few ulps": _scaled,
    "computed one dtype lower": _narrower,
}
_ON_GRADIENTS = {"gradients swapped": _swapped, "gradients detached": _zeros}
_SHARE_OF_STEP = {"no step": 0.0, "half a step": 0.5}


def _differ(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return not all(identical(first[name], second[name]) for name in first)


class _MutantSubject(OpSubject):
    def __init__(self, context: Context, name: str) -> None:
        super().__init__(context)
        self.name, self.has_changed = name, False

    def start(self, sample: Sample, label: str = "subject", junk: int = 0) -> OpRun:
        run = super().start(sample, label, junk)
        outputs = true = run.outputs()
        if self.name in _ON_INPUTS and _differ(tensors := _ON_INPUTS[self.name](sample), sample.tensors):
            outputs = super().start(replace(sample, tensors=tensors, layouts={}), label).outputs()
        if self.name == "truncated" and self._context.backend.dtype.itemsize == 2:
            precise = self.start_control(sample).outputs()
            outputs = {name: _truncated(precise[name], out) for name, out in outputs.items()}
        outputs = _ON_OUTPUTS.get(self.name, dict)(outputs)
        self.has_changed |= _differ(true, outputs)
        return cast(OpRun, _Replaced(run, outputs=lambda: outputs))

    def backward(self, run: OpRun, upstream: Mapping[str, Tensor]) -> Tensors:
        true = super().backward(run, upstream)
        grads = _ON_GRADIENTS.get(self.name, dict)(true)
        self.has_changed |= _differ(true, grads)
        return grads


class _MutantBench(Bench):
    def __init__(self, context: Context, name: str) -> None:
        super().__init__(context)
        self._share, self.has_changed = _SHARE_OF_STEP[name], False

    def subject(self, scenario: Scenario, hyper: Hyper) -> OptimizerRun:
        run = super().subject(scenario, hyper)

        def step(step: int, grads: Sequence[Tensor | None]) -> None:
            starts = [now["param"] for now in run.snapshots()]
            run.step(step, grads)
            ends = [now["param"] for now in run.snapshots()]
            shortened: list[Snapshot] = [
                {"param": start.double().lerp(end.double(), self._share).to(end.dtype)}
                for start, end in zip(starts, ends, strict=True)
            ]
            self.has_changed |= any(_differ(now, {"param": end}) for now, end in zip(shortened, ends, strict=True))
            run.adopt(shortened)

        return cast(OptimizerRun, _Replaced(run, step=step))


class _Replaced:
    """A run with some of its methods replaced."""

    def __init__(self, run: object, **methods: Callable[..., object]) -> None:
        vars(self).update(methods, _run=run)

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self)["_run"], name)
