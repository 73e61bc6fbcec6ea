"""A tensor on huge pages behaves as any other."""

import math

import pytest
import torch
from support import randn

from harness.numerics import memory
from harness.oracle import large_results, private


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64, torch.int8, torch.bool])
def test_a_copy_is_contiguous_aligned_and_its_own(dtype, monkeypatch):
    monkeypatch.setattr(memory, "_LEAST_BYTES", 1)
    source = randn(7, 5).mT
    copy = memory.converted(source, dtype)
    assert torch.equal(copy, source.to(dtype))
    assert (copy.is_contiguous(), copy.data_ptr() % 64, copy.storage_offset()) == (True, 0, 0)
    assert copy.untyped_storage().nbytes() == copy.nbytes
    copy.zero_()
    assert source.all()


aten = torch.ops.aten
X, Y = randn(2, 6, 5).double(), randn(2, 6, 5, seed=1).double()
MASKED = X.masked_fill(Y > 0, -math.inf).index_fill(1, torch.tensor([2]), -math.inf)
MASKED[1, 4, 0] = math.nan
ON_HUGE_PAGES = [
    (aten.mm.default, X[0], Y[0].T),
    (aten.bmm.default, X.mT, Y),
    (aten.addmm.default, Y[0, :, 0], X[0], Y[0].T),
    (aten.baddbmm.default, Y[0, 0], X.mT, Y),
    (aten.add.Tensor, X, Y[0]),
    (aten.sub.Tensor, Y[0, 0], X),
    (aten.mul.Tensor, X, 0.3),
    (aten.div.Tensor, X, Y.sum(-1, keepdim=True)),
    (aten.exp.default, X.float()),
    (aten._softmax.default, MASKED, 1, False),
    (aten._log_softmax.default, X, -1, False),
    (aten._safe_softmax.default, MASKED, -1),
    (aten._softmax_backward_data.default, X, Y, -1, torch.float64),
    (aten._log_softmax_backward_data.default, X, Y, 0, torch.float64),
]
AS_USUAL = [
    (aten.add.Tensor, X.mT, Y.mT),
    (aten.mul.Tensor, X[:, :, :1].contiguous(), Y[:, :1].contiguous()),
    (aten.mul.Tensor, X, Y[:1, :1, :1, None].contiguous()),
    (aten.mul.Tensor, X, 2j),
    (aten.add.Tensor, X.float(), Y),
    (aten.div.Tensor, X.long(), 3),
    (aten._safe_softmax.default, X, -1, torch.float32),
]


@pytest.mark.parametrize(
    ("call", "is_on_huge_pages"), [*((call, True) for call in ON_HUGE_PAGES), *((call, False) for call in AS_USUAL)]
)
def test_a_large_result_is_the_one_that_torch_gives(call, is_on_huge_pages, monkeypatch):
    monkeypatch.setattr(memory, "_LEAST_BYTES", 1)
    monkeypatch.setattr(large_results, "_LEAST_OPERAND", 1)
    op, *args = call
    result = large_results.run(private.describe(op), tuple(args), {})
    torch.testing.assert_close(result, op(*args), rtol=0, atol=0, equal_nan=True, check_stride=True)
    assert result.untyped_storage().resizable() != is_on_huge_pages
