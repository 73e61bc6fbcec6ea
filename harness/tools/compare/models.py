"""The two models as the subject and the reference of a check. The judge and the candidate's process both use it."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...checks.op.from_python import DirectCall, run_call
from ...inputs.sample import Given
from ...numerics.formats import Format, dtype_name, torch_dtype
from ...plan.check import Check
from ...plan.execution import Execution
from ...results.result import Result
from ...spec import resolve
from ...spec.case import Settings
from ...spec.vocabulary import float_dtype
from . import files
from .inputs import mapped, tensors_in
from .job import Job, Trial

# A model as a function of some of its parameters, by the reference's names, and of its inputs.
Forward = Callable[[Mapping[str, Tensor], tuple[Any, ...]], Any]


def reference_model(job: Job, seed: int) -> Module:
    return files.built(files.required(job.reference, ["Model", "ModelNew"]), job.reference, seed, job.device)


def prepared(model: Module, job: Job, device: str) -> Module:
    """On the device, and in the tested dtype and mode."""
    dtype = None if job.dtype is None else torch_dtype(job.dtype)
    model.to(device=device, dtype=dtype)
    for module in model.modules():
        # `to` leaves out the tensors that are plain attributes.
        for name, value in vars(module).items():
            if isinstance(value, Tensor):
                vars(module)[name] = value.to(device, dtype if value.is_floating_point() else None)
    if job.is_eval:
        model.eval()
    return model if job.backward else model.requires_grad_(False)


def tested_dtype(reference: Module, inputs: list[Any]) -> str:
    floats = [tensor.dtype for tensor in (*tensors_in(inputs), *reference.parameters()) if tensor.is_floating_point()]
    floats = [dtype for dtype in floats if dtype.itemsize == 2] or floats
    return float_dtype(dtype_name(max(floats, key=lambda dtype: Format.of(dtype).eps, default=torch.float32)))


def _in_float64(reference: Module, job: Job) -> Forward:
    wide = prepared(copy.deepcopy(reference), job.model_copy(update={"dtype": "fp64", "backward": False}), "cpu")
    constants: dict[str, Tensor] = dict(wide.named_parameters())
    for prefix, module in wide.named_modules():
        plain = {name: value for name, value in vars(module).items() if isinstance(value, Tensor)}
        constants |= {f"{prefix}.{name}".lstrip("."): value for name, value in plain.items()}

    def forward(parameters: Mapping[str, Tensor], inputs: tuple[Any, ...]) -> Any:
        device = tensors_in(inputs)[0].device
        state = {name: tensor.to(device) for name, tensor in constants.items()}
        # Copies, since a batch norm updates its buffers, and the reference runs many times.
        state |= {name: buffer.to(device, copy=True) for name, buffer in wide.named_buffers()}
        return torch.func.functional_call(wide, {**state, **parameters}, inputs)

    return forward


class _Trained(Module):
    """Has the reference's trainable parameters, so that both models get the same, and their gradients are checked."""

    def __init__(self, reference: Module, run: Forward, device: str) -> None:
        super().__init__()
        self._run, self._names = run, {}
        for name, parameter in reference.named_parameters():
            if parameter.requires_grad:
                self._names[name] = f"model_{name.replace('.', '_')}"
                self.register_parameter(self._names[name], torch.nn.Parameter(parameter.detach().to(device)))

    def forward(self, *inputs: Any) -> Any:
        return self._run({name: getattr(self, own) for name, own in self._names.items()}, inputs)


def _as_op(run: Forward, reference: Module, job: Job, device: str) -> Callable[..., Any]:
    """Without gradients the weights are constants, which a candidate may pack or fold once."""
    return _Trained(reference, run, device) if job.backward else lambda *inputs: run({}, inputs)


def _input_names(reference: Module, count: int) -> list[str]:
    names = [one.name for one in resolve.positional(reference.forward)]
    return names[:count] if len(names) >= count else [f"input{position}" for position in range(count)]


def checked(job: Job, trial: Trial, reference: Module, candidate: Forward, how: Execution) -> Result:
    """One trial as a check, with every probe."""
    device = job.device if how.recorded is None else "cpu"
    names = _input_names(reference, len(trial.inputs))
    positional = dict(zip(names, mapped(trial.inputs, lambda tensor: tensor.to(device)), strict=True))
    given = {}
    for name, value in positional.items():
        if isinstance(value, Tensor):
            given[name] = Given(value)
        elif isinstance(value, list | tuple) and value and all(isinstance(item, Tensor) for item in value):
            given[name] = Given(list(value))
    promise = {} if job.intermediates is None else {"intermediates": job.intermediates}
    mutates = [names[position] for position in trial.mutated]
    settings = Settings(name="candidate", backward=job.backward, mutates=mutates, **promise)
    check = Check(settings, tested_dtype(reference, trial.inputs), job.device, "eager", seed=trial.seed)
    ops = (_as_op(run, reference, job, device) for run in (candidate, _in_float64(reference, job)))
    return run_call(check, DirectCall(next(ops), next(ops), positional, {}, given, may_return_more=False), how)
