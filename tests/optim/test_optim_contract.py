"""What every optimizer in harness.optim promises."""

import copy
import io
import pickle

import pytest
import torch
from torch.nn import Parameter
from torch.optim import SGD, AdamW

from harness.optim import LARS, Adam, MasterWeights
from harness.subjects.devices import problem

WITH_MASTERS = {
    "mixed": lambda params: Adam(params, lr=0.01, weight_decay=0.1),
    "masters": lambda params: MasterWeights(AdamW(params, lr=0.01)),
    "flat": lambda params: MasterWeights(AdamW(params, lr=0.01), flat=True),
    "masters_adam": lambda params: MasterWeights(Adam(params, lr=0.01), flat=True),
    "masters_lars": lambda params: MasterWeights(LARS(SGD(params, lr=0.1, momentum=0.9), trust_coef=0.1)),
}
BUILDS = {
    **WITH_MASTERS,
    "full": lambda params: Adam(params, lr=0.01, precision="full"),
    "memory_efficient": lambda params: Adam(params, lr=0.01, precision="memory_efficient"),
    "pure": lambda params: Adam(params, lr=0.01, precision="pure_fp16", optim_scale=4, scale_interval=3),
    "lars": lambda params: LARS(SGD(params, lr=0.1, momentum=0.9, weight_decay=0.1), trust_coef=0.1),
}
every = pytest.mark.parametrize("name", BUILDS)
with_masters = pytest.mark.parametrize("name", WITH_MASTERS)


def parameters(name, device="cpu"):
    dtypes = [torch.float32] * 3 if name == "full" else [torch.float16, torch.bfloat16, torch.float16]
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(3, 4, generator=generator).T, torch.randn(5, generator=generator), torch.tensor(0.5)]
    return [Parameter(value.to(dtype).to(device)) for value, dtype in zip(values, dtypes, strict=True)]


def train(optimizer, params, seeds):
    for seed in seeds:
        generator = torch.Generator().manual_seed(seed)
        for index, param in enumerate(params):
            grad = (torch.randn(param.shape, generator=generator) / 8).to(param.dtype).to(param.device)
            param.grad = None if (seed + index) % 4 == 3 else grad
        optimizer.step()


def assert_same(one, other):
    (first, first_params), (second, second_params) = one, other
    torch.testing.assert_close(first_params, second_params, rtol=0, atol=0)
    for a, b in zip(first_params, second_params, strict=True):
        torch.testing.assert_close(dict(first.state[a]), dict(second.state[b]), rtol=0, atol=0)


def started(name, steps=5):
    params = parameters(name)
    optimizer = BUILDS[name](params)
    train(optimizer, params, range(steps))
    return optimizer, params


@every
@pytest.mark.parametrize("steps", [0, 1, 5])
@pytest.mark.parametrize("model_first", [True, False])
def test_resume_is_bit_exact(name, steps, model_first):
    optimizer, params = started(name, steps)
    buffer = io.BytesIO()
    torch.save(optimizer.state_dict(), buffer)
    buffer.seek(0)
    fresh = [Parameter(param.detach().clone() if model_first else torch.zeros_like(param)) for param in params]
    resumed = BUILDS[name](fresh)
    resumed.load_state_dict(torch.load(buffer, weights_only=True))
    if not model_first:
        for new, old in zip(fresh, params, strict=True):
            new.data.copy_(old)
    for run in (optimizer, params), (resumed, fresh):
        train(*run, range(5, 10))
    assert_same((optimizer, params), (resumed, fresh))


@every
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))])
def test_a_copy_continues_alike_and_apart(name, clone):
    run = started(name)
    torch.optim.lr_scheduler.StepLR(run[0], 1)
    twin = clone(run)
    train(*twin, range(5, 10))
    assert not torch.equal(run[1][0], twin[1][0])
    train(*run, range(5, 10))
    assert_same(run, twin)


@every
def test_a_shallow_copy_steps_the_same_parameters(name):
    optimizer, params = started(name, 2)
    twin = copy.copy(optimizer)
    train(twin, params, range(2, 5))
    assert_same((twin, params), started(name))


@every
def test_a_newer_format_is_refused(name):
    optimizer, _ = started(name, 1)
    for key in optimizer.state_dict().keys() - {"state", "param_groups"}:
        saved = optimizer.state_dict()
        saved[key]["format"] += 1
        with pytest.raises(ValueError, match="upgrade precision-harness"):
            optimizer.load_state_dict(saved)


@every
def test_only_the_parameters_view_is_written(name):
    memory = torch.ones(4, 6, dtype=parameters(name)[0].dtype)
    param = Parameter(memory[1:3, ::2])
    param.grad = grad = torch.full((3, 2), 0.25, dtype=param.dtype).T
    BUILDS[name]([param]).step()
    assert param.grad is grad
    assert (grad == 0.25).all()
    assert (param < 1).all()
    assert (memory != 1).sum() == param.numel()


@every
def test_schedulers_closures_and_added_groups(name):
    first, added, _ = parameters(name)
    optimizer = BUILDS[name]([first])
    optimizer.add_param_group({"params": added})
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda _: 1, lambda epoch: epoch])

    def closure():
        optimizer.zero_grad()
        (first.sum() + added.sum()).backward()
        return "loss"

    for moves in (False, True):
        before = added.detach().clone()
        assert optimizer.step(closure) == "loss"
        scheduler.step()
        assert torch.equal(added, before) != moves


@every
def test_the_lazy_device_agrees_with_the_cpu(name):
    if problem("lazy") is not None:
        pytest.skip("this torch has no lazy device")
    params = parameters(name, "lazy")
    train(BUILDS[name](params), params, range(2))
    for lazy, eager in zip(params, started(name, 2)[1], strict=True):
        torch.testing.assert_close(lazy.cpu(), eager, rtol=torch.finfo(eager.dtype).eps, atol=1e-6)


@with_masters
@pytest.mark.parametrize("handle", [torch.Tensor.detach, lambda param: param.data])
def test_an_edit_of_the_model_reaches_the_master_and_spares_the_rest(name, handle):
    optimizer, params = started(name)
    expected = optimizer.state[params[0]]["master"].clone()
    handle(params[0])[0, 0] = expected[0, 0] = 7
    optimizer.param_groups[0]["lr"] = 0
    train(optimizer, params, [0])
    assert params[0][0, 0] == 7
    assert torch.equal(optimizer.state[params[0]]["master"], expected)


@with_masters
def test_an_edit_of_a_master_reaches_the_model(name):
    optimizer, params = started(name)
    optimizer.state[params[0]]["master"].fill_(7.0001)
    optimizer.param_groups[0]["lr"] = 0
    train(optimizer, params, [0])
    assert (params[0] == 7).all()
    assert (optimizer.state[params[0]]["master"] == 7.0001).all()


@with_masters
def test_state_tensors_are_live(name):
    (source, theirs), (target, ours) = started(name, 8), started(name, 8)
    for tensor in [*ours, *(v for p in ours for v in target.state[p].values() if torch.is_tensor(v))]:
        tensor.detach().zero_()
    for mine, other in zip(ours, theirs, strict=True):
        mine.detach().copy_(other)
        for key, value in source.state[other].items():
            if torch.is_tensor(value):
                assert key == "step" or value.shape == other.shape
                target.state[mine][key].copy_(value)
    for run in (source, theirs), (target, ours):
        train(*run, [8])
    assert_same((source, theirs), (target, ours))
