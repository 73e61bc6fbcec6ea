cast_to_e4m3fn: &narrowing
  backend: eager
  op: fp8.py:cast
  reference: fp8.py:unchanged
  inputs: {x: [N]}
  args: {to: torch.float8_e4m3fn}
  outputs: {out: {dtype: e4m3fn}}
  tolerance: exact
  tags: fp8
  examples:
    # Ties go to the even neighbour, and the largest value is 448.
    - {inputs: {x: [17, 19, 448, 464, 1000, 0.0009765625]}, expect: [17, 19, 448, 464, 1000, 0.0009765625]}

cast_to_e5m2:
  <<: *narrowing
  args: {to: torch.float8_e5m2}
  outputs: {out: {dtype: e5m2}}
  examples:
    - {inputs: {x: [9, 11, 57344, 61440]}, expect: [9, 11, 57344, 61440]}

cast_from_fp8:
  backend: eager
  op: fp8.py:cast
  reference: fp8.py:unchanged
  dtypes: [e4m3fn, e5m2]
  inputs: {x: [N]}
  args: {to: torch.bfloat16}
  outputs: {out: {dtype: bf16}}
  tolerance: exact
  tags: fp8

scaled_mm_bf16: &scaled
  description: cuBLAS needs multiples of 16, and has no product of two e5m2 matrices.
  backend: eager
  op: fp8.py:scaled_mm
  reference: fp8.py:scaled_product
  dtypes: [e4m3fn, e5m2]
  inputs:
    a: [M, K]
    b: {shape: [N, K], dtype: e4m3fn}
    scale_a: {shape: [], dtype: fp32, range: [0.01, 4]}
    scale_b: {shape: [], dtype: fp32, range: [0.01, 4]}
  args: {to: torch.bfloat16}
  sweep: {K: {multiple_of: 16}, N: {multiple_of: 16}}
  layouts: contiguous
  backward: false
  outputs: {out: {dtype: bf16}}
  tags: fp8
  known:
    # 14 bits in place of 24 are 2^10 roundoffs a term, where the bound allows some dozens.
    - device: cuda
      kind: accuracy
      max_ratio: 512
      reason: Hopper's fp8 tensor cores add with about 14 bits (see docs/findings.md)

scaled_mm_fp32:
  <<: *scaled
  args: {to: torch.float32}
  outputs: {out: {dtype: fp32}}
