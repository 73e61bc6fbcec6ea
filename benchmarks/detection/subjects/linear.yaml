bench_linear:
  reference: linear.py:reference
  inputs: {x: [B, K], weight: [5, K], bias: [5]}
  variants:
    ok_torch:
      op: linear.py:ok_torch
    ok_split_k:
      op: linear.py:ok_split_k
    ok_multiply_reduce:
      op: linear.py:ok_multiply_reduce
    ok_tiled_backward:
      op: linear.py:ok_tiled_backward
    bad_accumulator_16bit:
      op: linear.py:bad_accumulator_16bit
    bad_tf32_fp32:
      op: linear.py:bad_tf32_fp32
    bad_dropped_tail:
      op: linear.py:bad_dropped_tail
    bad_truncation_16bit:
      op: linear.py:bad_truncation_16bit
    bad_weight_strides:
      op: linear.py:bad_weight_strides
    bad_weight_grad_atomics_16bit:
      op: linear.py:bad_weight_grad_atomics_16bit
