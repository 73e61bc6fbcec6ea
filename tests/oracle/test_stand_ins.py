"""References may call functions of torch's that mean something else in float64, or that do not run there."""

import pytest
import torch
from support import randn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import harness

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
right_and_wrong = pytest.mark.parametrize(("factor", "status"), [(1.0, "passed"), (1.05, "failed")])
ENDS = torch.tensor([16, 16, 48, 64], dtype=torch.int32)


@each_dtype
@pytest.mark.parametrize(("eps", "status"), [(2.0**-23, "passed"), (0.0, "failed")])
@pytest.mark.parametrize("norm", [F.rms_norm, torch.rms_norm], ids=["functional", "torch"])
def test_an_rms_norm_keeps_its_default_epsilon(norm, dtype, eps, status):
    def op(x):
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()).to(dtype)

    x = randn(8, 128, dtype=dtype) / 1024
    assert harness.check(op, x, reference=lambda x: norm(x, (128,))).status == status


@each_dtype
def test_that_is_the_epsilon_which_torch_takes(dtype):
    x = randn(8, 128, dtype=dtype) / 1024
    assert harness.check(torch.nn.RMSNorm(128, dtype=dtype), x, backward=False).status == "passed"


@each_dtype
@right_and_wrong
@pytest.mark.parametrize(
    "shapes", [((64, 32), (4, 32, 16)), ((4, 16, 32), (32, 64)), ((16, 64), (64, 32))], ids=["rows", "columns", "inner"]
)
def test_a_grouped_matmul_is_followed(shapes, dtype, factor, status):
    def reference(left, right, ends):
        return torch._grouped_mm(left, right, offs=ends)

    def op(left, right, ends):
        return (reference(left.float(), right.float(), ends) * factor).to(dtype)

    left, right = (randn(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes))
    result = harness.check(op, left, right, ENDS, reference=reference)
    assert result.status == status, result


@right_and_wrong
def test_a_large_grouped_matmul_is_judged_by_rows(factor, status):
    def reference(left, right, ends):
        return torch._grouped_mm(left, right, offs=ends)

    def op(left, right, ends):
        return (reference(left.float(), right.float(), ends) * factor).bfloat16()

    left, right = randn(64, 32, dtype=torch.bfloat16), randn(4, 32, 2048, dtype=torch.bfloat16, seed=1)
    result = harness.check(op, left, right, ENDS, reference=reference, backward=False, max_memory="16MiB")
    assert (result.status, "rows (dimension 2 of right)" in " ".join(result.notes)) == (status, True), result


def test_a_large_loss_of_an_rms_norm_keeps_that_epsilon():
    def loss(x):
        return F.rms_norm(x, (128,)).abs().mean()

    x = randn(3000, 128) / 1024 * torch.linspace(0.1, 2, 3000)[:, None] ** 2
    result = harness.check(loss, x, max_memory="16MiB")
    assert (result.status, "of its 3,000 rows" in " ".join(result.notes)) == ("passed", True), result


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@each_dtype
@right_and_wrong
def test_flex_attention_is_followed(dtype, factor, status):
    window = create_block_mask(lambda b, h, row, key: (key <= row) & (row - key < 20), None, None, 64, 64, "cpu")
    distance = torch.arange(64)[:, None] - torch.arange(64)

    def reference(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, row, key: score - (row - key) / 8, window)

    def op(q, k, v):
        scores = q.float() @ k.float().mT / 4 * factor - distance / 8
        return (scores.masked_fill((distance < 0) | (distance >= 20), -torch.inf).softmax(-1) @ v.float()).to(dtype)

    inputs = [randn(1, 2, 64, 16, dtype=dtype, seed=seed) for seed in range(3)]
    result = harness.check(op, *inputs, reference=reference, backward=False)
    assert result.status == status, result


def test_floats_may_be_viewed_as_complex_numbers():
    def rotated(x):
        return (x.float().view(torch.complex64) * 1j).view(torch.float32)

    assert harness.check(rotated, randn(8, 32), backward=False).status == "passed"


def test_a_nested_tensor_is_refused_and_does_not_end_the_process():
    def reference(x):
        return torch.nested.as_nested_tensor([x[:5], x[5:]], layout=torch.jagged).softmax(-1).values()

    result = harness.check(lambda x: x.softmax(-1), randn(16, 32), reference=reference)
    assert (result.status, "sparse or nested tensors" in result.reason) == ("error", True)
