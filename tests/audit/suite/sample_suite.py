"""A suite with planted weaknesses, each beside a sound twin. `test_audit.py` audits a copy of it."""

import pickle
import unittest
import warnings
import weakref

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode


def ramp(dtype=torch.float32, length=64):
    return torch.linspace(-2, 2, length).to(dtype)


def kernel(x, w):
    return (x.float() * w.float()).to(x.dtype)


def formula(x, w):
    return x * w


def close(a, b):
    return torch.allclose(a, b, atol=1e-3)


def leaves_early(a, b):
    if not torch.allclose(a, b):
        raise AssertionError("they differ")


def check(a, b, atol):
    assert_close(a, b, rtol=0, atol=atol)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_loose(dtype):
    x, w = ramp(dtype), ramp(dtype).cos()
    out = kernel(x, w)
    expected = formula(x.float(), w.float())
    assert_close(out.float(), expected, rtol=0.1, atol=0.1)


def test_figures():
    assert_close(ramp() + 1e-4, ramp(), rtol=1e-3, atol=1e-2)


def test_large_figures():
    x = ramp(length=300_000)
    assert_close(
        torch.cat([x, torch.tensor([1e-4, torch.inf])]),
        torch.cat([x, torch.tensor([0, torch.inf])]),
        rtol=1e-3,
        atol=1e-2,
    )


def test_zeros_pass():
    assert torch.allclose(ramp() * 1e-4, ramp() * 1.5e-4, atol=1e-3)


@pytest.mark.parametrize("scale", [1, 1e-4])
def test_zeros_pass_once(scale):
    assert_allclose(ramp().numpy() * scale, ramp().numpy() * scale, 1e-3, 1e-3)


def test_zeros_are_meant():
    expected = torch.zeros(64)
    assert torch.allclose(expected, ramp() * 1e-9)
    assert_close(ramp() * 1e-9, ramp() * 0)


def test_an_infinity_is_not_zero():
    assert_close(torch.tensor([0, 1e-9, -torch.inf]), torch.tensor([0, 1e-9, -torch.inf]))


def test_same_tensor():
    x = ramp()
    assert_close(x.mul_(2), x.detach())


def test_other_views_of_one_tensor():
    x = torch.eye(3)
    assert_close(x, x.T)


def test_thrown_away():
    torch.allclose(ramp(), ramp() + 1)
    ramp().allclose(ramp()), "a message"
    close(ramp(), ramp())
    _ = torch.allclose(ramp(), ramp())


def test_results_are_used():
    is_close = torch.allclose(ramp(), ramp())
    assert is_close
    assert close(ramp(), ramp())
    assert all(torch.allclose(x, x.clone()) for x in [ramp()])
    if not torch.allclose(ramp(), ramp()):
        pytest.fail("they differ")
    leaves_early(ramp(), ramp())


def test_it_chooses_a_branch():
    x = ramp()
    assert (1 if torch.allclose(x, x) else 2) == 1


def test_near_limit():
    assert_allclose(np.ones(3) + 9e-4, np.ones(3), rtol=1e-3)


def test_no_assertion_of_closeness():
    assert not torch.allclose(ramp(), ramp() + 1)
    with pytest.raises(AssertionError, match="not close"):
        assert_close(ramp(), ramp() + 1)
    if torch.allclose(ramp(), ramp()):
        assert torch.autograd.gradcheck(torch.sin, ramp(torch.float64, 2).requires_grad_())


def test_helper():
    check(ramp(), ramp(), 5)
    check(ramp(), ramp(), 1e-7)


def test_container():
    assert_close({"a": [ramp(), None], "b": ramp(torch.float16)}, {"a": [ramp(), None], "b": ramp(torch.float16)})


def test_unreadable():
    assert_close(ramp().to("meta"), ramp().to("meta"))
    assert_allclose(np.ones(2), np.ones(2), equal_nan=False, atol=np.float32(0))


def test_many_calls():
    for _ in range(300):
        assert torch.allclose(ramp(), ramp())


def test_fails():
    assert_close(ramp() + 1, ramp())


@pytest.mark.parametrize("name", ["<script>alert(1)</script>"])
def test_hostile(name):
    assert_close(ramp(), ramp(), msg="</pre><img src=x>")


class TestCase(unittest.TestCase):
    def test_unittest(self):
        self.assertTrue(torch.allclose(ramp(), ramp()))
        self.assertFalse(torch.allclose(ramp(), ramp() + 1))


def scripted(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.allclose(a, b)


def test_nothing_shows():
    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return "ours" if func is torch.allclose else super().__torch_function__(func, types, args, kwargs)

    class Counting(TorchDispatchMode):
        # Or this would import Dynamo, which takes seconds.
        _should_skip_dynamo = classmethod(lambda cls: False)

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            ops.append(func)
            return func(*args, **(kwargs or {}))

    x, y, state, ops = ramp(), ramp(), torch.get_rng_state(), []
    with warnings.catch_warnings(action="error"), np.errstate(all="raise"):
        assert_close(x, y, rtol=0, atol=0)
        assert_close(x / 0, y / 0)
    assert torch.allclose(x.as_subclass(Subclass), y) == "ours"
    with Counting():
        assert torch.allclose(x, y)
    assert ops == [torch.ops.aten.allclose.default]
    with warnings.catch_warnings(action="ignore"):
        assert torch.jit.script(scripted)(x, y)
    with pytest.raises(RuntimeError, match="did not match"):
        torch.allclose(x, y.double())
    assert pickle.loads(pickle.dumps(assert_close)) is assert_close
    assert torch.equal(state, torch.get_rng_state())
    alive = weakref.ref(x.resize_(1000))
    del x
    assert alive() is None
