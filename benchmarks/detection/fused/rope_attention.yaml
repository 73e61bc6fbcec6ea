fused_rope_attention:
  reference: rope_attention.py:reference
  intermediates: low
  dtypes: [fp16, bf16]
  values: [normal, positive]
  layouts: [contiguous]
  inputs:
    q: [2, 45, 32]
    k: [2, 45, 32]
    v: [2, 45, 32]
    wq: {shape: [32], range: [0.5, 1.5]}
    wk: {shape: [32], range: [0.5, 1.5]}
  variants:
    ok_torch:
      op: rope_attention.py:ok_torch
    ok_fp32:
      op: rope_attention.py:ok_fp32
    ok_three_kernels:
      op: rope_attention.py:ok_three_kernels
    ok_complex_sdpa:
      op: rope_attention.py:ok_complex_sdpa
    bad_scale:
      op: rope_attention.py:bad_scale
    bad_key_position:
      op: rope_attention.py:bad_key_position
    bad_backward_norm_term:
      op: rope_attention.py:bad_backward_norm_term
    bad_backward_weight_gain:
      op: rope_attention.py:bad_backward_weight_gain
