"""Matrix products in float32, of which the bounds and the emulated kernels take many.

torch gives them to MKL, which uses AVX-512 only on Intel's CPUs. On AMD's, oneDNN is therefore twice as fast.
"""

import torch
from torch import Tensor

from . import private

_HAS_ONEDNN_KERNELS = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# With fewer terms in each sum, writing the result takes most of the time. And each new shape costs a fixed time.
_LEAST_TERMS, _LEAST_PRODUCTS = 256, 2**22


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, up to the order of its sums. It has no gradient."""
    return private.onednn_linear(left, right.T) if suits_onednn(left, right) else left @ right


def suits_onednn(left: Tensor, right: Tensor) -> bool:
    if not (_HAS_ONEDNN_KERNELS and _is_plain_matrix(left) and _is_plain_matrix(right)):
        return False
    (rows, terms), columns = left.shape, right.shape[1]
    if terms < _LEAST_TERMS or rows * terms * columns < _LEAST_PRODUCTS or terms != len(right):
        return False
    # For any other layout, oneDNN has only a slow kernel.
    is_dense = right.is_contiguous() or right.T.is_contiguous()
    return is_dense and bool(torch.backends.mkldnn.enabled)


def _is_plain_matrix(tensor: Tensor) -> bool:
    is_strided = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.dtype == torch.float32 and is_strided and tensor.is_cpu and tensor.dim() == 2
