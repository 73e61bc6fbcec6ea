"""The subject and the reference that a case names."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...inputs.protocol import CheckProtocol
from ...inputs.sample import Sample
from ...plan.check import CaseCheck
from ...plan.outputs import GRADIENTS
from ...spec import resolve
from ...spec.case import folder
from ...spec.fields import listed
from ..common.arguments import arguments
from .calling import Caller, Op, is_module_class


def op_of(check: CaseCheck, protocol: CheckProtocol) -> Op:
    def load(is_reference: bool) -> Caller:
        caller = CaseCaller(check, is_reference=is_reference)
        if protocol.number == 1:
            # It never took this for the name of a result.
            caller.names = [name for name in caller.names if name != GRADIENTS]
        return caller

    case = check.case
    fixed = [name for name, spec in case.inputs.items() if spec.dtype]
    return Op(lambda: load(False), lambda: load(True), check.reference_backend, case.reference is not None, fixed)


class CaseCaller(Caller):
    def __init__(self, check: CaseCheck, *, is_reference: bool) -> None:
        case = self._case = check.case
        target = resolve.target(check.reference if is_reference else check.subject, folder(case))
        self._args = dict(case.args if is_reference else {**case.args, **check.overrides.args})
        is_other_code = is_reference and case.reference is not None
        self._builds = check.kind == "module" and (is_module_class(target) or not is_other_code)
        if is_module_class(target) and not self._builds:
            raise TypeError(f"{target.__name__} is a module class; name it with 'module', not 'op'")
        super().__init__(check, target, is_reference=is_reference, is_formula=is_other_code and not self._builds)
        self._built: tuple[Mapping[str, Any], torch.nn.Module] | None = None

    @property
    def is_module(self) -> bool:
        return self._builds or super().is_module

    def module(self, names: Mapping[str, Any]) -> torch.nn.Module | None:
        if super().is_module or not self._builds:
            return super().module(names)
        if self._built is None or self._built[0] != names:
            init = arguments({} if self._case.init is None else self._case.init, names)
            # The same seed gives the subject and its reference the same random buffers.
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                module = self._target(**init) if isinstance(init, dict) else self._target(*listed(init))
            if not isinstance(module, torch.nn.Module):
                raise TypeError(f"module must build a torch.nn.Module, not a {type(module).__name__}")
            self._built = names, module.train(self._case.train)
        return self._built[1]

    def arguments(self, sample: Sample, inputs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        keywords = sample.signature.keywords
        order = self._case.call or [name for name in inputs if name not in keywords]
        kwargs = arguments({**self._args, **sample.args}, sample.names)
        kwargs |= {name: inputs[name] for name in inputs if name in keywords}
        return arguments(list(order), sample.names, inputs), kwargs

    def _state_arguments(self, sample: Sample, state: Mapping[str, Tensor]) -> dict[str, Any]:
        """It also gets the `init` arguments that it asks for."""
        found = {}
        if isinstance(self._case.init, dict):
            wanted = resolve.parameters(self._target).keys() - {"bias"}
            found = {name: value for name, value in arguments(self._case.init, sample.names).items() if name in wanted}
        return found | super()._state_arguments(sample, state)
