"""4-bit elements, which lie two to a byte along the last dimension, with the first in the low half."""

import torch
from torch import Tensor

FP4 = torch.float4_e2m1fn_x2
# By code. The next eight codes are their negatives.
E2M1_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# The value of each code.
VALUES = {
    "e2m1": (*E2M1_SIZES, *(-size for size in E2M1_SIZES)),
    "int4": (*range(8), *range(-8, 0)),
    "uint4": tuple(range(16)),
}


def packed(values: Tensor, name: str) -> Tensor:
    """The bytes of values that the format holds exactly."""
    if not values.dim() or values.shape[-1] % 2:
        raise ValueError(
            f"{name} packs two elements into a byte, so the last size of {list(values.shape)} must be even; "
            "limit it, as in sweep: {K: {multiple_of: 32}}"
        )
    if name == "e2m1":
        sizes = values.new_tensor(E2M1_SIZES)
        codes = torch.bucketize(values.abs().contiguous(), sizes) + 8 * values.signbit()
    else:
        codes = values.long() & 15
    return (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)


def unpacked(data: Tensor, name: str, dtype: torch.dtype) -> Tensor:
    """The values in these bytes. The last dimension doubles."""
    codes = torch.stack([data & 15, data >> 4], -1).flatten(-2)
    return torch.tensor(VALUES[name], dtype=dtype, device=data.device)[codes.int()]
