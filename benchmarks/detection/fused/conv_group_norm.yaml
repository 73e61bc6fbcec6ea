fused_conv_group_norm:
  reference: conv_group_norm.py:reference
  intermediates: low
  dtypes: [fp16, bf16]
  values: [normal, positive]
  layouts: [contiguous]
  inputs:
    x: [2, 16, 49]
    w: [32, 16, 3]
    gamma: {shape: [32], range: [0.5, 1.5]}
    beta: {shape: [32], range: [-1, 1]}
  variants:
    ok_torch:
      op: conv_group_norm.py:ok_torch
    ok_fp32:
      op: conv_group_norm.py:ok_fp32
    ok_implicit_gemm:
      op: conv_group_norm.py:ok_implicit_gemm
    ok_folded_affine:
      op: conv_group_norm.py:ok_folded_affine
    bad_clamped_halo:
      op: conv_group_norm.py:bad_clamped_halo
    bad_padded_count:
      op: conv_group_norm.py:bad_padded_count
    bad_backward_variance_term:
      op: conv_group_norm.py:bad_backward_variance_term
    bad_backward_gamma_gain:
      op: conv_group_norm.py:bad_backward_gamma_gain
