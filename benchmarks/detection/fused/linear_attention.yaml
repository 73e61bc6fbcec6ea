fused_linear_attention:
  reference: linear_attention.py:reference
  intermediates: low
  dtypes: [fp16, bf16]
  values: [normal, positive]
  layouts: [contiguous]
  inputs:
    q: [2, 57, 16]
    k: [2, 57, 16]
    v: [2, 57, 32]
    log_decay: {shape: [2, 57], range: [-0.2, -0.005]}
  variants:
    ok_torch:
      op: linear_attention.py:ok_torch
    ok_fp32:
      op: linear_attention.py:ok_fp32
    ok_chunked:
      op: linear_attention.py:ok_chunked
    ok_quadratic:
      op: linear_attention.py:ok_quadratic
    bad_state_not_decayed:
      op: linear_attention.py:bad_state_not_decayed
    bad_output_gain:
      op: linear_attention.py:bad_output_gain
    bad_backward_state_not_carried:
      op: linear_attention.py:bad_backward_state_not_carried
    bad_backward_exclusive_sum:
      op: linear_attention.py:bad_backward_exclusive_sum
