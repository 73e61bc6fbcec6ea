import copy
from functools import partial

import pytest
import torch
from torch import nn, optim

from harness.optim import LARS, Adam, LossScaler, MasterWeights

both_forms = pytest.mark.parametrize("flat", [False, True])
ROUNDED = [(torch.float16, [3.099609375, 5.1015625]), (torch.bfloat16, [3.09375, 5.09375])]


def line(dtype=torch.float16):
    """The parameters of 3x + 5, and its L1 loss at (2, 12), whose gradient is (-2, -1)."""
    params = [nn.Parameter(torch.tensor([value], dtype=dtype)) for value in (3, 5)]
    return params, lambda: (params[0] * 2 + params[1] - 12).abs().sum()


def values(params):
    return [param.item() for param in params]


def sgd(params, **options):
    return MasterWeights(optim.SGD(params, lr=0.125), **{"loss_scale": LossScaler(128), **options})


@both_forms
@pytest.mark.parametrize(("dtype", "expected"), ROUNDED)
def test_known_answer(flat, dtype, expected):
    params, loss = line(dtype)
    scaler = LossScaler(1, window=1, tolerance=1, floor=1)
    optimizer = MasterWeights(Adam(params, lr=0.1), flat=flat, loss_scale=scaler)
    assert loss().item() == 1
    optimizer.backward(loss())
    assert optimizer.clip_grad_norm(0) == pytest.approx(5**0.5)
    optimizer.step()
    assert (values(params), scaler.scale) == (expected, 2)
    holders = optimizer.param_groups[0]["params"]
    assert len(holders) == (1 if flat else 2)
    assert torch.equal(torch.cat(holders), torch.tensor([3.1, 5.1]))


@pytest.mark.parametrize(("dtype", "expected"), ROUNDED)
def test_known_answer_without_masters(dtype, expected):
    params, loss = line(dtype)
    loss().backward()
    Adam(params, lr=0.1, precision="memory_efficient").step()
    assert values(params) == expected


def test_memory_efficient_state_stays_fp32_through_a_load():
    model = nn.Linear(5, 5).half()
    optimizer = Adam(model.parameters(), lr=1e-5, precision="memory_efficient")
    (model(torch.ones(5).half()).sum() / 1024).backward()
    optimizer.step()
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for param in model.parameters():
        state = optimizer.state[param]
        assert (param.dtype, state["exp_avg"].dtype) == (torch.float16, torch.float32)
        torch.testing.assert_close(state["exp_avg_sq"], torch.full(param.shape, 1e-3 / 2**20), rtol=1e-6, atol=0)


@both_forms
@pytest.mark.parametrize(
    "inner",
    [
        partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
        partial(optim.Adagrad, initial_accumulator_value=0.1),
        partial(optim.RMSprop, weight_decay=0.1),
        optim.Rprop,
    ],
)
def test_as_a_drop_in_it_is_the_inner_optimizer_and_one_rounding(flat, inner):
    generator = torch.Generator().manual_seed(0)
    dtypes = [torch.float16, torch.bfloat16, torch.float32]
    params = [nn.Parameter(torch.randn(2, 3, generator=generator).to(dtype)) for dtype in dtypes]
    twins = [nn.Parameter(param.detach().float().clone()) for param in params]
    optimizer, plain = MasterWeights(inner(params), flat=flat), inner(twins)
    for step in range(4):
        for index, (param, twin) in enumerate(zip(params, twins, strict=True)):
            param.grad = None if index == step else torch.randn(2, 3, generator=generator).to(param.dtype)
            twin.grad = None if index == step else param.grad.float()
        optimizer.step()
        plain.step()
        for param, twin in zip(params, twins, strict=True):
            torch.testing.assert_close(optimizer.master_of(param), twin, rtol=1e-6, atol=1e-7)
            assert torch.equal(param, optimizer.master_of(param).to(param.dtype))
    assert optimizer.scaler.state_dict() == LossScaler().state_dict()


@both_forms
def test_accumulating_multiplying_and_clipping_need_no_first_zero_grad(flat):
    params, loss = line()
    optimizer = sgd(params, flat=flat)
    optimizer.backward(loss())
    optimizer.scale(loss()).backward()
    optimizer.multiply_grads(2)
    assert optimizer.clip_grad_norm(5**0.5) == pytest.approx(4 * 5**0.5)
    optimizer.step()
    assert (values(params), params[0].grad.item()) == ([3.25, 5.125], -512)


@pytest.mark.parametrize(("limit", "expected"), [(5**0.5 / 2, [3.125, 5.0625]), (3, [3.25, 5.125])])
def test_max_grad_norm(limit, expected):
    params, loss = line()
    optimizer = sgd(params, max_grad_norm=limit)
    optimizer.step(lambda: optimizer.backward(loss()))
    assert values(params) == expected


@pytest.mark.parametrize(("scale", "survives"), [("auto", True), (1024, True), (None, False)])
def test_scaling_rescues_small_gradients(scale, survives):
    param = nn.Parameter(torch.zeros(1).half())
    optimizer = sgd([param], loss_scale=scale)
    optimizer.backward(param.float().sum() * 2**-30)
    optimizer.step()
    assert optimizer.master_of(param).item() == (-(2**-33) if survives else 0)


@both_forms
@pytest.mark.parametrize("limit", [None, 1])
def test_an_overflow_skips_the_step_with_or_without_clipping(flat, limit):
    params, loss = line()
    optimizer = MasterWeights(optim.Adam(params, lr=0.1), flat=flat, max_grad_norm=limit)
    for skipped, expected in [(True, [3, 5]), (False, ROUNDED[0][1])]:
        optimizer.backward(loss())
        optimizer.step()
        optimizer.zero_grad()
        assert (optimizer.last_step_skipped, values(params), optimizer.scaler.scale) == (skipped, expected, 2**14)


def test_only_a_scaled_backward_pass_marks_gradients_as_scaled():
    params, loss = line()
    optimizer = sgd(params)
    scaled = optimizer.scale(loss())
    optimizer.zero_grad()
    scaled.backward()
    optimizer.step()
    nn.ParameterList(params).zero_grad()
    optimizer.scale(loss())
    loss().backward()
    optimizer.step()
    assert values(params) == [3.5, 5.25]


@pytest.mark.parametrize("order", ["plain scaled", "scaled plain step", "scaled step step", "scaled step scaled"])
def test_scaled_and_unscaled_gradients_never_mix(order):
    params, loss = line()
    optimizer = sgd(params)
    actions = {"plain": lambda: loss().backward(), "scaled": lambda: optimizer.backward(loss()), "step": optimizer.step}
    *allowed, last = order.split()
    for action in allowed:
        actions[action]()
    with pytest.raises(RuntimeError, match="zero_grad"):
        actions[last]()
    optimizer.zero_grad(set_to_none=False)
    optimizer.backward(loss())
    assert optimizer.clip_grad_norm(0) == pytest.approx(5**0.5)


def test_the_scaler_resumes_in_mid_window():
    params, loss = line()
    optimizer = sgd(params, loss_scale=LossScaler(8, window=2), max_grad_norm=9)
    optimizer.step(lambda: optimizer.backward(loss()))
    resumed = sgd(params, loss_scale=None)
    resumed.load_state_dict(optimizer.state_dict())
    resumed.zero_grad()
    resumed.step(lambda: resumed.backward(loss()))
    assert (resumed.scaler.scale, resumed.max_grad_norm) == (16, 9)


@both_forms
def test_sparse_gradients(flat):
    table = nn.Embedding.from_pretrained(torch.ones(3, 1).half(), freeze=False, sparse=True)
    optimizer = sgd(table.parameters(), flat=flat)
    optimizer.backward(table(torch.tensor([1, 1])).sum())
    assert optimizer.clip_grad_norm(0) == 2
    optimizer.step()
    assert values(table.weight) == [1, 0.75, 1]


@both_forms
def test_the_map_goes_both_ways(flat):
    model = nn.Linear(3, 2).bfloat16()
    optimizer = MasterWeights(optim.SGD(model.named_parameters()), flat=flat)
    assert optimizer.scaler is None
    for param in model.parameters():
        assert optimizer.model_of(optimizer.master_of(param)) is param
        assert torch.equal(optimizer.master_of(param), param.float())
    for lookup in (optimizer.master_of, optimizer.model_of):
        with pytest.raises(ValueError, match="this tensor is not"):
            lookup(model.weight.detach())


def test_state_from_before_the_wrapping_is_kept_and_widened():
    params, loss = line()
    inner = optim.SGD(params, momentum=0.9)
    loss().backward()
    inner.step()
    with pytest.raises(ValueError, match="has not stepped"):
        MasterWeights(inner, flat=True)
    momentum = MasterWeights(inner).state[params[0]]["momentum_buffer"]
    assert (momentum.item(), momentum.dtype) == (-2, torch.float32)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda params: MasterWeights(LARS(optim.SGD(params)), flat=True), "flat=False"),
        (lambda params: MasterWeights(optim.Adafactor(params), flat=True), "flat=False"),
        (lambda params: MasterWeights(sgd(params)), "already has"),
        (lambda params: MasterWeights(Adam(params, precision="pure_fp16")), "leave it unset"),
        (lambda params: sgd(params, loss_scale=0), "loss_scale"),
        (lambda params: sgd(params, loss_scale="dynamic"), "loss_scale"),
        (lambda params: sgd(params, max_grad_norm=-1), "max_grad_norm"),
        (lambda params: sgd(params).add_param_group({"params": params[0]}), "more than once"),
        (lambda params: sgd(params).load_state_dict(sgd(params, flat=True).state_dict()), "flat=True"),
        (lambda params: sgd(params).load_state_dict(sgd(params[:1]).state_dict()), "in number or in shape"),
    ],
)
def test_refusals(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(line()[0])


def test_going_round_the_wrapper_is_refused():
    params, _ = line()
    optimizer = sgd(params[:1])
    optimizer.master_of(params[0]).sum().backward()
    with pytest.raises(RuntimeError, match="model_of"):
        optimizer.step()
    optimizer.zero_grad()
    optimizer.optimizer.add_param_group({"params": params[1]})
    with pytest.raises(RuntimeError, match="has no master"):
        optimizer.step()
