quantise_mxfp8: &quantiser
  backend: eager
  op: quantised.py:to_mxfp8
  reference: torch.clone
  dtypes: [bf16]
  inputs: {x: [3, K]}
  sweep: {K: {multiple_of: 32}}
  outputs: {out: {dtype: mxfp8}}
  tags: quantised

quantise_nvfp4:
  <<: *quantiser
  op: quantised.py:to_nvfp4
  outputs: {out: {dtype: nvfp4}}

rms_norm_to_int8:
  backend: eager
  op: quantised.py:rms_norm_to_int8
  reference: quantised.py:rms_norm
  dtypes: [bf16]
  inputs: {x: [3, D], w: [D]}
  outputs: {out: {dtype: int8, block: -1}}
  tags: quantised

dequantise_mxfp4:
  backend: eager
  op: quantised.py:from_mxfp4
  reference: torch.clone
  dtypes: [fp32]
  inputs: {w: {shape: [3, K], dtype: mxfp4}}
  sweep: {K: {multiple_of: 32}}
  tolerance: exact
  tags: quantised

int4_linear:
  backend: eager
  op: quantised.py:int4_linear
  reference: torch.nn.functional.linear
  dtypes: [bf16]
  inputs:
    x: [5, K]
    w: {shape: [9, K], dtype: int4, block: 32}
  sweep: {K: {multiple_of: 32}}
  backward: false
  tags: quantised

mxfp8_linear:
  backend: eager
  op: quantised.py:mxfp8_linear
  reference: quantised.py:linear_allowing_mxfp8
  dtypes: [bf16]
  inputs: {x: [16, K], w: [24, K]}
  sweep: {K: {multiple_of: 32, max: 256}}
  backward: false
  tags: quantised

integer_sum:
  backend: eager
  op: torch.sum
  dtypes: [int8, int32]
  inputs: {x: [3, N]}
  args: {dim: -1}
  tags: quantised
