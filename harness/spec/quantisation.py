"""How a quantised tensor is stored: its elements, the blocks that share a scale, and the scales' dtype."""

from dataclasses import dataclass

from .vocabulary import PACKED_DTYPES

# In `block`, it stands for the whole of a dimension.
WHOLE = -1
ELEMENT_DTYPES = ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e2m1", "int8", "int4")
SCALE_DTYPES = ("e8m0", "e4m3fn", "fp16", "bf16", "fp32")


@dataclass(frozen=True)
class Quantisation:
    elements: str
    block: tuple[int, ...] = ()  # its lengths along the last dimensions. Empty if there are no scales
    scale: str | None = None  # None if the case leaves it open

    @property
    def is_packed(self) -> bool:
        return self.elements in PACKED_DTYPES


BLOCK_FORMATS = {
    "mxfp8": Quantisation("e4m3fn", (32,), "e8m0"),
    "mxfp8_e5m2": Quantisation("e5m2", (32,), "e8m0"),
    "mxfp4": Quantisation("e2m1", (32,), "e8m0"),
    "nvfp4": Quantisation("e2m1", (16,), "e4m3fn"),
}


def quantisation_of(dtype: str | None, block: tuple[int, ...] | None, scale: str | None) -> Quantisation | None:
    """From the keys of an input or an output. None for a dtype whose tensors torch can compute with as they are."""
    if dtype in BLOCK_FORMATS:
        named = BLOCK_FORMATS[dtype]
        return Quantisation(named.elements, block or named.block, scale or named.scale)
    if block is None:
        if scale is not None:
            raise ValueError("scale is the dtype of the blocks' scales; give block too, as in block: 128")
        return Quantisation(dtype) if dtype is not None and dtype in PACKED_DTYPES else None
    if dtype is None or dtype not in ELEMENT_DTYPES:
        raise ValueError(f"with block, dtype is that of the elements: one of {', '.join(ELEMENT_DTYPES)}")
    return Quantisation(dtype, block, scale)
