import pytest
import torch
from torch.nn import Parameter

from harness.optim import Adam, Precision

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
HALF_MODES = ["mixed", "memory_efficient", "pure_fp16"]


def problem(dtype, devices=("cpu", "cpu")):
    generator = torch.Generator().manual_seed(1)
    weight, bias, x = (torch.randn(shape, generator=generator).to(dtype) for shape in [(10, 5), (10,), (5,)])
    weight, bias = Parameter((weight / 4).to(devices[0])), Parameter((bias / 4).to(devices[1]))
    return [weight, bias], lambda: ((weight @ x.to(weight.device)).to(bias.device) + bias).float().square().sum()


def descends(optimizer, loss):
    def closure():
        optimizer.zero_grad()
        value = loss()
        value.backward()
        return value

    losses = [optimizer.step(closure).item() for _ in range(5)]
    return losses[-1] < losses[0]


def one(value=1.0, dtype=FP16):
    return Parameter(torch.tensor([value], dtype=dtype))


def step(optimizer, *grads):
    for param, grad in zip((p for group in optimizer.param_groups for p in group["params"]), grads, strict=True):
        param.grad = None if grad is None else torch.full_like(param, grad)
    optimizer.step()


@pytest.mark.parametrize(
    ("asked", "dtype", "mode", "moments"),
    [
        (None, FP32, "full", FP32),
        *((None, half, "mixed", FP32) for half in (FP16, BF16)),
        *(("memory_efficient", half, "memory_efficient", FP32) for half in (FP16, BF16)),
        *(("pure_fp16", half, "pure_fp16", half) for half in (FP16, BF16)),
    ],
)
def test_each_mode_descends_with_its_own_dtypes(asked, dtype, mode, moments):
    params, loss = problem(dtype)
    optimizer = Adam(params, precision=asked)
    assert optimizer.optim_scale == (2**16 if mode == "pure_fp16" else 1)
    assert descends(optimizer, loss)
    assert optimizer.precision is Precision(mode)
    assert "lr: 0.001" in repr(optimizer)
    for param in params:
        state = optimizer.state[param]
        assert (param.dtype, state["exp_avg"].dtype, state["exp_avg_sq"].dtype) == (dtype, moments, moments)
        assert ("master" in state) == (mode == "mixed")
        if mode == "mixed":
            assert state["master"].dtype == FP32
            assert torch.equal(state["master"].to(dtype), param)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(("mode", "dtype"), [("full", FP32), ("mixed", FP16), ("pure_fp16", FP16)])
def test_two_gpus(mode, dtype):
    params, loss = problem(dtype, ("cuda:0", "cuda:1"))
    optimizer = Adam(params, precision=mode)
    assert descends(optimizer, loss)
    for param in params:
        moment = optimizer.state[param]["exp_avg"]
        assert (moment.device, moment.dtype) == (param.device, FP16 if mode == "pure_fp16" else FP32)


def test_pure_mode_under_a_grad_scaler():
    class Fp16GradScaler(torch.amp.GradScaler):
        def _unscale_grads_(self, optimizer, inv_scale, found_inf, allow_fp16):
            return super()._unscale_grads_(optimizer, inv_scale, found_inf, True)

    params, loss = problem(FP16)
    optimizer, scaler = Adam(params, precision="pure_fp16"), Fp16GradScaler("cpu", init_scale=2**8)
    before = loss().item()
    for _ in range(5):
        optimizer.zero_grad()
        scaler.scale(loss()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert loss().item() < before


@pytest.mark.parametrize(
    ("grad", "steps", "options", "expected"),
    [
        (1e-6, 1, {}, 0.9240253073),
        (1, 1, {"weight_decay": 0.1}, 0.8968377540),
        (1, 3, {"weight_decay": 0.1}, 0.6931219519),
        (1e-6, 1, {"eps_inside_sqrt": True}, 0.9999683772),
        (1, 1, {"weight_decay": 0.1, "eps_inside_sqrt": True}, 0.8968382223),
        (1, 3, {"weight_decay": 0.1, "eps_inside_sqrt": True}, 0.6931227941),
        (1, 1, {"bias_correction": False}, 1 - 0.01 / (0.001**0.5 + 1e-8)),
    ],
)
def test_known_values(grad, steps, options, expected):
    param = one(dtype=torch.float64)
    optimizer = Adam([param], lr=0.1, **options)
    for _ in range(steps):
        step(optimizer, grad)
    assert param.item() == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize(("mode", "expected"), [("mixed", 0.98046875), ("memory_efficient", 1)])
def test_only_a_master_keeps_small_updates(mode, expected):
    param = one(dtype=BF16)
    optimizer = Adam([param], lr=1e-3, precision=mode)
    for _ in range(20):
        step(optimizer, 1)
    assert param.item() == expected


def test_each_parameter_counts_its_own_steps():
    early, late = one(dtype=FP32), one(dtype=FP32)
    optimizer = Adam([late, early], lr=0.1)
    for grads in [(None, None), (None, 1), (1, 1)]:
        step(optimizer, *grads)
    assert [optimizer.state[param]["step"] for param in (early, late)] == [2, 1]
    assert [early.item(), late.item()] == pytest.approx([0.8, 0.9])


def test_the_scale_doubles_up_to_its_limit_and_keeps_the_true_moments():
    param = one()
    optimizer = Adam([param], precision="pure_fp16", optim_scale=2**15, scale_interval=1)
    step(optimizer, 0.25)
    assert optimizer.optim_scale == 2**16
    assert optimizer.state[param]["exp_avg"].item() / 2**16 == pytest.approx(0.025, rel=1e-3)
    step(optimizer, 0.25)
    assert optimizer.optim_scale == 2**16


def test_clean_steps_count_once_however_many_groups_there_are():
    optimizer = Adam([{"params": [one()]}, {"params": [one()]}], precision="pure_fp16", optim_scale=4, scale_interval=2)
    scales = []
    for grad in [1, 1, 1, torch.inf, 1, 1]:
        step(optimizer, grad, grad)
        scales.append(optimizer.optim_scale)
    assert scales == [4, 8, 8, 4, 4, 8]


def test_the_scale_does_not_rise_past_what_the_moments_allow():
    param = one()
    optimizer = Adam([param], precision="pure_fp16", optim_scale=2**15, scale_interval=1)
    step(optimizer, 15)
    with pytest.raises(ValueError, match="would overflow"):
        optimizer.optim_scale = 2**16
    assert (optimizer.optim_scale, optimizer.state[param]["exp_avg"].item()) == (2**15, 1.5 * 2**15)
    optimizer.optim_scale = 2
    assert optimizer.state[param]["exp_avg"].item() == 3


@pytest.mark.parametrize("spike", [100, torch.inf, torch.nan])
def test_an_overflow_in_the_last_group_changes_nothing_but_the_scale(spike):
    params = [one(), one()]
    optimizer = Adam([{"params": [param]} for param in params], lr=0.1, precision="pure_fp16")

    def truth():
        moments = [s[name].item() for s in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
        return [(p.item(), optimizer.state[p]["step"]) for p in params], [m / optimizer.optim_scale for m in moments]

    step(optimizer, 0.5, 0.5)
    before = truth()
    step(optimizer, 0.5, spike)
    assert (optimizer.optim_scale, truth()) == (2**15, before)


def test_exploding_state_raises():
    weight = one(torch.inf)
    optimizer = Adam([weight], precision="pure_fp16")
    optimizer.optim_scale = 1
    weight.square().sum().backward()
    with pytest.raises(RuntimeError, match="below 1"):
        optimizer.step()
    assert optimizer.optim_scale == 1


@pytest.mark.parametrize(
    "option",
    [
        *({"betas": betas} for betas in [(1, 0), (0.9, -0.1), (0.9,), 0.9]),
        *({"lr": lr} for lr in [-1, torch.nan, "1e-3"]),
        *({"eps": -1}, {"weight_decay": -1}, {"optim_scale": 0.5}, {"scale_interval": 0}, {"precision": "half"}),
    ],
)
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Adam([one()], **option)


def test_amsgrad_and_sparse_gradients_are_refused():
    param = one(dtype=FP32)
    with pytest.raises(RuntimeError, match="AMSGrad"):
        Adam([param], amsgrad=True)
    param.grad = torch.ones(1).to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        Adam([param]).step()


@pytest.mark.parametrize("mode", HALF_MODES)
def test_half_modes_refuse_fp32_in_any_position(mode):
    with pytest.raises(AssertionError, match="fp16 or bf16"):
        Adam([one(), one(dtype=FP32)], precision=mode)
    optimizer = Adam([one()], precision=mode)
    with pytest.raises(ValueError, match="fp16 or bf16"):
        optimizer.add_param_group({"params": [one(dtype=FP32)]})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("mode", Precision)
def test_modes_by_name(mode):
    for spelling in (mode, mode.name, mode.name.lower(), mode.value.upper()):
        assert Adam([one()], precision=spelling).precision is mode


def test_a_state_of_another_mode_or_shape_is_refused():
    optimizer = Adam([one()], precision="pure_fp16")
    step(optimizer, 1)
    with pytest.raises(ValueError, match="precision='pure_fp16'"):
        Adam([one()]).load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="shape"):
        Adam([Parameter(torch.ones(2).half())], precision="pure_fp16").load_state_dict(optimizer.state_dict())
