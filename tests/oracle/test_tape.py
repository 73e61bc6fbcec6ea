"""A tape gives what the reference's own code gives, and float32 errors what float64 ones do."""

import pytest
import torch
from support import randn
from taped import LENGTHS, STRAIGHT, expected_of, inputs_in
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence

import harness
from harness.oracle import sizes
from harness.oracle.expectation import Expectation
from harness.oracle.recorder import Recorder

STEERED = {
    "a number": lambda x, w: x * w.max().item(),
    "a branch": lambda x, w: x * w if x.sum() > 0 else x + w,
    "a shape": lambda x, w: (x * w)[x > 0],
    "a list": lambda x, w: (x * w)[x.argmax(0).tolist()],
    "experts from a top-k": lambda x, w: x[torch.where(x.topk(2).indices == 0)[0]] * w,
    "integers that a float overwrites": lambda x, w: x * LENGTHS.clone().copy_(x[:3, 0]).sum().item(),
    "a part of those": lambda x, w: x * torch.cat([LENGTHS, x[0].argmax()[None]])[0].item(),
    "the memory of integers": lambda x, w: x * int(LENGTHS.numpy()[0]),
    "a branch in inference mode": lambda x, w: x * w if torch.inference_mode()(bool)(x.sum() > 0) else x + w,
    "a list of its own numbers": lambda x, w: x * torch.tensor([[row.max()] for row in x]),
    "splits from a top-k": lambda x, w: x.tensor_split(x[0, :6].argmax()[None])[0].sum() * w,
    "packed lengths": lambda x, w: pack_padded_sequence(x, x[:, :4].argmax(1) + 1, True, False).data.sum() * w,
    "a Python function": lambda x, w: x.detach().clone().apply_(abs) * w,
    "chance": lambda x, w: F.dropout(x * w),
}


def figures(expected):
    bounds = [expected.bound(key, level).double() for level in ("fp32", "low", "operands") for key in expected.outputs]
    return [*expected.values.values(), *bounds, *(spread.sigma for spread in expected.spreads.values())]


@pytest.mark.parametrize("op", STRAIGHT.values(), ids=STRAIGHT)
def test_a_tape_gives_the_bounds_and_the_spreads_of_the_code(op, monkeypatch):
    played = expected_of(op, inputs_in(torch.float16), typical=True, rough=True)
    monkeypatch.setattr(Recorder, "tape", lambda self, outputs: None)
    run = expected_of(op, inputs_in(torch.float16), typical=True, rough=True)
    assert (played.replays, run.replays) == (True, False)
    torch.testing.assert_close(figures(played), figures(run), rtol=1e-5, atol=0)


@pytest.mark.parametrize("op", STRAIGHT.values(), ids=STRAIGHT)
def test_one_forward_serves_another_upstream_gradient(op):
    inputs = inputs_in(torch.float16)
    first = expected_of(op, inputs, keeps_forward=True)
    first.bound("x", "low")
    forward = first.hand_on()
    assert forward is not None
    second, alone = expected_of(op, inputs, seed=3, forward=forward), expected_of(op, inputs, seed=3)
    torch.testing.assert_close(figures(second), figures(alone), rtol=1e-5, atol=0)


@pytest.mark.parametrize("op", STEERED.values(), ids=STEERED)
def test_a_reference_that_its_values_steer_has_no_tape(op):
    expected = expected_of(op, inputs_in(torch.bfloat16), keeps_forward=True)
    assert (expected.replays, expected.hand_on()) == (False, None)


IN_INFERENCE_MODE = {
    "a reshape that copies": lambda x: (x * x).exp().mT.reshape(-1).sin(),
    "contiguous": lambda x: (x * x).mT.contiguous().sin(),
    "a cast": lambda x: (x * x).float().to(x.dtype).sin(),
    "a block": lambda x: F.linear(F.scaled_dot_product_attention(x, x, x), x).softmax(-1),
}


@pytest.mark.parametrize("op", IN_INFERENCE_MODE.values(), ids=IN_INFERENCE_MODE)
def test_inference_mode_changes_no_bound_and_no_spread(op):
    x = inputs_in(torch.bfloat16, 0.25)["x"]
    usual, inferring = (
        Expectation(lambda wide, way=way: {"out": way(wide["x"])}, {"x": x}, x.dtype, typical=True, rough=True)
        for way in (op, torch.inference_mode()(op))
    )
    assert inferring.replays
    torch.testing.assert_close(figures(inferring), figures(usual), rtol=1e-5, atol=0)


def test_a_block_passes_against_its_reference_in_inference_mode():
    def block(x, up, down):
        return (F.gelu(x @ up) @ down).mT.contiguous()

    tensors = [randn(rows, 64, dtype=torch.bfloat16, seed=at) / 4 for at, rows in enumerate((30, 64, 64))]
    result = harness.check(block, *tensors, reference=torch.inference_mode()(block), backward=False)
    assert result.status == "passed"


def test_numbers_that_a_reference_gathers_in_a_list_keep_their_errors():
    def by_list(x, w):
        return torch.tensor([(row * w).sum() for row in x]) * w[:6]

    def by_stack(x, w):
        return torch.stack([(row * w).sum().detach() for row in x]) * w[:6]

    listed, stacked = (expected_of(op, inputs_in(torch.bfloat16)).bound("out", "low") for op in (by_list, by_stack))
    assert (listed >= stacked * 0.99).all()


def test_a_tape_keeps_the_constants_that_the_reference_read():
    scale = torch.full((40,), 2.0, dtype=torch.float64)
    early, late = (expected_of(lambda x, w: x * scale + w, inputs_in(torch.bfloat16)) for _ in range(2))
    bound = early.bound("out", "low")
    scale *= 100
    assert torch.equal(late.bound("out", "low"), bound)


@pytest.mark.usefixtures("two_calls_a_sample")
def test_a_check_runs_the_code_of_its_reference_once():
    dtypes = []

    def reference(x):
        dtypes.append(x.dtype)
        return x.softmax(-1)

    result = harness.check(lambda x: x.softmax(-1), randn(6, 40, dtype=torch.bfloat16), reference=reference)
    assert (result.status, result.outputs[1].resolution < 0.1, dtypes) == ("passed", True, [torch.float64])


@pytest.mark.parametrize("scale", [1e-6, 1.0, 16.0])
@pytest.mark.parametrize("op", STRAIGHT.values(), ids=STRAIGHT)
def test_errors_in_float32_are_those_in_float64(op, scale, monkeypatch):
    narrow = expected_of(op, inputs_in(torch.bfloat16, scale))
    monkeypatch.setattr(sizes, "ORDINARY_LEAST", torch.inf)
    wide = expected_of(op, inputs_in(torch.bfloat16, scale))
    assert (narrow.bound("out", "low").dtype, wide.bound("out", "low").dtype) == (torch.float32, torch.float64)
    for ours, theirs in zip(figures(narrow), figures(wide), strict=True):
        # Neither says anything of a value that a kernel may have overflowed on.
        torch.testing.assert_close(ours.clamp(max=1e30), theirs.clamp(max=1e30), rtol=0.03, atol=1e-25, equal_nan=True)


@pytest.mark.parametrize(
    ("values", "is_ordinary"),
    [
        ([0.0, 1.0, -3e4], True),
        ([1.0, -torch.inf, torch.finfo(torch.float32).min], True),
        ([0.0, 1.0, 1e-20], False),
        ([1.0, 1e12], False),
        ([1.0, torch.inf], False),
        ([1.0, torch.nan], False),
    ],
)
def test_only_values_of_ordinary_size_and_masks_get_errors_in_float32(values, is_ordinary):
    assert sizes.range_of([torch.tensor(values)]).is_ordinary == is_ordinary


def test_a_value_below_float32s_range_is_not_taken_for_an_exact_zero():
    x = torch.tensor([-300.0, 0.0], dtype=torch.bfloat16)
    expected = Expectation(lambda wide: {"out": wide["x"].exp() * wide["x"]}, {"x": x}, x.dtype)
    assert (expected.bound("out", "fp32") > 0).tolist() == [True, False]
