"""A tensor on huge pages behaves as any other."""

import pytest
import torch
from support import randn

from harness.numerics import memory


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
