# Every case fails until MENDED is set.
scale: &quantiser
  op: quantisers.py:to_mxfp8
  reference: torch.clone
  dtypes: [bf16]
  inputs: {x: [5, 64]}
  outputs: {out: {dtype: mxfp8}}
  variants: {wrong: {fault: nearest}}

elements:
  <<: *quantiser
  op: quantisers.py:to_nvfp4
  outputs: {out: {dtype: nvfp4}}
  variants: {wrong: {fault: swapped}}

cast:
  <<: *quantiser
  op: quantisers.py:to_fp4
  outputs: {out: {dtype: e2m1}}
  variants: {wrong: {fault: truncated}}

round_trip:
  op: quantisers.py:round_trip
  dtypes: [bf16]
  inputs: {x: [5, 64]}
  backward: false
  variants: {wrong: {fault: nearest}}

dequantiser:
  op: quantisers.py:from_mxfp4
  reference: torch.clone
  dtypes: [fp32]
  inputs: {w: {shape: [3, 64], dtype: mxfp4}}
  variants: {wrong: {fault: rolled}}
