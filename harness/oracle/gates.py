"""Gives a gate, such as the factor on `x` in GELU or SiLU, the same allowance however the reference spells it.

`(1 + tanh(z / 2)) / 2` is right to a roundoff of 1, and `sigmoid(z)` to a roundoff of its own, perhaps tiny, value.
Good kernels use both, and so it is with `1 + erf` and `erfc`. A sigmoid that gates nothing keeps its tight bound.
"""

import weakref

import torch
from torch import Tensor

from .call import Call, Errors
from .roundoff import Roundoff

# A gate that is so much smaller than a roundoff is zero in any kernel.
_SHUT = 2.0**40
OPS = frozenset({"sigmoid", "erfc", "exp", "add", "reciprocal", "mul", "div"})


class Gates:
    def __init__(self) -> None:
        # Whether each was made in the backward. There, a product with one from the forward is only its slope.
        self._gates: weakref.WeakKeyDictionary[torch.UntypedStorage, bool] = weakref.WeakKeyDictionary()
        self._exponentials: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        # Each `1 + exp(z)`, with its exponential.
        self._divisors: weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor] = weakref.WeakKeyDictionary()

    def follow(self, call: Call, errors: Errors) -> None:
        """Takes note of an op that has just run, and widens its `errors` if it applies a gate."""
        name, made = call.op.name, call.out.untyped_storage()
        if name in ("sigmoid", "erfc"):
            self._gates[made] = call.backward
        elif name == "exp":
            self._exponentials.add(made)
        elif name == "add" and self._exponentials:
            first, second = call.args[:2]
            if not isinstance(second, Tensor) and second == 1 and first.untyped_storage() in self._exponentials:
                self._divisors[made] = first
        elif name in ("reciprocal", "div") and self._divisors:
            self._divide(call, errors)
        elif name == "mul" and self._gates:
            self._multiply(call, errors)

    def is_gate(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._gates

    def _multiply(self, call: Call, errors: Errors) -> None:
        for gate, other in (call.args, call.args[::-1]):
            if not isinstance(gate, Tensor) or self._gates.get(gate.untyped_storage()) != call.backward:
                continue
            if not isinstance(other, Tensor):
                self._gates[call.out.untyped_storage()] = call.backward
            elif errors and errors[0] is not None:
                slack = gate_slack(call.roundoff, gate)
                errors[0].addcmul_(slack, call.shadow.size(other).values)
                # The backward reads the gate again.
                call.shadow.put(gate, torch.maximum(call.shadow.dense(gate), slack))

    def _divide(self, call: Call, errors: Errors) -> None:
        divisor = call.args[-1]
        if not isinstance(divisor, Tensor) or (power := self._divisors.get(divisor.untyped_storage())) is None:
            return
        slack = gate_slack(call.roundoff, 1 / divisor)
        if call.op.name == "reciprocal":
            self._gates[call.out.untyped_storage()] = call.backward
        elif errors and errors[0] is not None:
            errors[0] += slack * call.roundoff.size(torch.as_tensor(call.args[0], device=slack.device)).values
        if power.shape == divisor.shape:
            # The backward takes the slope from the exponential, where a kernel takes it from the gate's value.
            as_exponential = call.roundoff.us + slack * divisor * divisor
            call.shadow.put(power, call.shadow.dense(power) + as_exponential.nan_to_num(0.0, 0.0))


def gate_slack(roundoff: Roundoff, gate: Tensor) -> Tensor:
    return (gate * _SHUT).to(roundoff.dtype).abs_().clamp_(max=roundoff.u / 4)
