"""Tensor subclasses as inputs and parameters."""

import pytest
import torch
import torch.nn.functional as F
from support import faults, randn

import harness


class Scaled(torch.Tensor):
    """int8 elements with a scale for each row. Its linear layer multiplies by `gain` too."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, elements, scale, gain):
        return torch.Tensor._make_wrapper_subclass(cls, elements.shape, dtype=scale.dtype)

    def __init__(self, elements, scale, gain):
        self.elements, self.scale, self.gain = elements, scale, gain

    def dequantize(self):
        return self.elements * self.scale

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        own = next(arg for arg in args if isinstance(arg, cls))
        if func in (torch.ops.aten.detach.default, torch.ops.aten.clone.default):
            return cls(own.elements.clone(), own.scale.clone(), own.gain)
        return func(*(own.dequantize() * own.gain if arg is own else arg for arg in args), **(kwargs or {}))


def weight(gain=1.0, dtype=torch.float32):
    return Scaled((30 * randn(16, 64, seed=1)).to(torch.int8), (randn(16, 1, seed=2).abs() / 99).to(dtype), gain)


@pytest.mark.parametrize(("dtype", "gain"), [(torch.float32, 1.001), (torch.bfloat16, 1.03)])
def test_the_reference_gets_the_values_that_an_encoded_input_stands_for(dtype, gain):
    x = randn(8, 64, dtype=dtype)
    assert harness.check(F.linear, x, weight(1.0, dtype)).status == "passed"
    assert faults(harness.check(F.linear, x, weight(gain, dtype))) == {("out", "accuracy"), ("grad.input", "accuracy")}


@pytest.mark.parametrize("values", [lambda w: w, lambda w: w.dequantize(), lambda w: w.elements * w.scale])
def test_a_reference_may_read_an_encoded_tensor_in_its_own_terms(values):
    def check(gain):
        op, reference = lambda x, ws: F.linear(x, ws["up"]), lambda x, ws: x @ values(ws["up"]).t()
        return harness.check(op, randn(8, 64), {"up": weight(gain)}, reference=reference).status

    assert [check(1.0), check(1.001)] == ["passed", "failed"]


def test_an_encoded_parameter_is_judged_and_one_that_is_trained_is_no_pass():
    def check(gain, requires_grad=False, **keys):
        layer = torch.nn.Linear(64, 16)
        layer.weight = torch.nn.Parameter(weight(gain), requires_grad)
        return harness.check(layer, randn(8, 64), **keys).status

    assert [check(1.0), check(1.001)] == ["passed", "failed"]
    assert [check(gain, reference=torch.nn.Linear(64, 16)) for gain in (1.0, 1.001)] == ["passed", "failed"]
    assert [check(1.0, True), check(1.0, True, grad="input")] == ["inconclusive", "passed"]


def test_an_encoded_result_is_judged_by_its_values():
    def check(gain):
        elements = weight().elements
        op, reference = lambda scale: Scaled(elements, scale * gain, 1.0), lambda scale: elements * scale
        return harness.check(op, randn(16, 1), reference=reference, backward=False).status

    assert [check(1.0), check(1.001)] == ["passed", "failed"]


class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result * args[0].gain if func is torch.exp else result


def test_any_other_subclass_reaches_the_subject_with_its_class_and_its_attributes():
    def check(gain):
        x = randn(33).as_subclass(Tagged)
        x.gain = gain
        return harness.check(torch.exp, x, reference=torch.exp)

    assert (check(1.0).status, faults(check(1.001))) == ("passed", {("out", "accuracy"), ("grad.input", "accuracy")})
