import copy
import pickle

import pytest
import torch
from torch.nn import Parameter
from torch.optim import SGD

from harness.optim import LARS, MasterWeights, compute_adaptive_lr

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
ADAPTED = [2.99700000002, 4.001333333324]


def ratio(weight, grad, *options, dtype, device="cpu"):
    return compute_adaptive_lr(*(torch.tensor(n, dtype=dtype, device=device) for n in (weight, grad)), *options)


def stepped(param=(3, 4), grad=(0.6, -0.8), lr_twice=False, **group):
    weight = Parameter(torch.tensor(param, dtype=torch.float64))
    weight.grad = torch.tensor(grad, dtype=torch.float64)
    LARS(SGD([{"params": [weight], "lr": 1, "weight_decay": 0.1, **group}]), lr_twice=lr_twice).step()
    return weight.tolist()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("weight", "grad", "expected"), [(1, 1, 0.25), (0, 1, 1), (1, 0, 1), (torch.nan, 1, 1)])
def test_exact_ratios(dtype, weight, grad, expected):
    result = ratio(weight, grad, 1, 2, 1, dtype=dtype)
    assert (result.item(), result.dtype) == (expected, dtype)


@pytest.mark.parametrize(("dtype", "rel"), [(torch.float64, 1e-14), (torch.float32, 5e-7), (torch.float16, 2e-3)])
def test_published_ratio(dtype, rel):
    result = ratio(1.234, 5.678, 1e-4, 1e-8, 1e-3, dtype=dtype)
    assert result.item() == pytest.approx(2.1732532227579745e-4, rel=rel, abs=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("args", [(1, 1, 1, 2, 1), (0, 1, 1, 1, 1), (1, 0, 1, 1, 1), (1.234, 5.678, 1e-4, 1e-8, 1e-3)])
def test_gpu_agrees_with_cpu(dtype, args):
    on_gpu = ratio(*args, dtype=dtype, device="cuda").cpu()
    torch.testing.assert_close(on_gpu, ratio(*args, dtype=dtype), rtol=2 * torch.finfo(dtype).eps, atol=0)


def test_out_is_written_and_returned():
    out = torch.zeros(())
    assert compute_adaptive_lr(torch.ones(()), torch.ones(()), 1, 2, 1, out) is out
    assert out == 0.25


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ADAPTED),
        ({"weight_decay": 0}, [2.99700000003, 4.00399999996]),
        ({"grad": (0, 0)}, [2.7, 3.6]),
        ({"param": (0, 0)}, [-0.6, 0.8]),
        ({"momentum": 0.9, "dampening": 0.5}, ADAPTED),
        ({"lars_adaptation": False, "lr": 0.1}, [2.91, 4.04]),
        ({"lars_adaptation": False, "lr": 0.1, "lr_twice": True}, [2.991, 4.004]),
        ({"lr": 0.5, "lr_twice": True}, [2.99850000001, 4.000666666662]),
    ],
)
def test_one_step(options, expected):
    assert stepped(**options) == pytest.approx(expected, rel=1e-12)


def test_a_closures_gradients_are_adapted():
    weight = Parameter(torch.tensor([3, 4], dtype=torch.float64))
    slope = torch.tensor([0.6, -0.8], dtype=torch.float64)
    LARS(SGD([weight], lr=1, weight_decay=0.1)).step(lambda: (weight @ slope).backward())
    assert weight.tolist() == pytest.approx(ADAPTED, rel=1e-12)


def test_fp16_norms_do_not_overflow():
    weight = Parameter(torch.full((2,), 6e4, dtype=torch.float16))
    weight.grad = weight.detach().clone()
    LARS(SGD([weight], lr=1), trust_coef=0.5).step()
    assert weight.tolist() == [3e4, 3e4]


def reloaded(optimizer):
    fresh = LARS(SGD([Parameter(torch.ones(1))], lr=1))
    fresh.load_state_dict(optimizer.state_dict())
    return fresh


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o)), reloaded])
def test_copies_keep_every_option(clone):
    inner = SGD([{"params": [Parameter(torch.ones(1))], "lars_adaptation": False}], lr=0.1)
    twin = clone(LARS(inner, eps=0.5, trust_coef=0.42, lr_twice=True))
    assert (type(twin.optimizer), twin.eps, twin.trust_coef, twin.lr_twice) == (SGD, 0.5, 0.42, True)
    assert (twin.param_groups[0]["lr"], twin.param_groups[0]["lars_adaptation"]) == (0.1, False)


def test_refusals():
    inner = SGD([Parameter(torch.ones(1))])
    for name in ("eps", "trust_coef"):
        with pytest.raises(ValueError, match=name):
            LARS(inner, **{name: -1})
    with pytest.raises(ValueError, match=r"MasterWeights\(LARS"):
        LARS(MasterWeights(inner))
