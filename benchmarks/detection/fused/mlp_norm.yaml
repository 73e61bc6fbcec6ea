fused_mlp_norm:
  reference: mlp_norm.py:reference
  intermediates: low
  dtypes: [fp16, bf16]
  values: [normal, positive]
  layouts: [contiguous]
  inputs:
    x: [55, 24]
    w1: [56, 24]
    b1: {shape: [56], range: [-0.5, 0.5]}
    w2: [24, 56]
    b2: {shape: [24], range: [-0.5, 0.5]}
    gamma: {shape: [24], range: [0.5, 1.5]}
    beta: [24]
  variants:
    ok_torch:
      op: mlp_norm.py:ok_torch
    ok_fp32:
      op: mlp_norm.py:ok_fp32
    ok_epilogues:
      op: mlp_norm.py:ok_epilogues
    ok_split_hidden:
      op: mlp_norm.py:ok_split_hidden
    bad_unbiased_variance:
      op: mlp_norm.py:bad_unbiased_variance
    bad_last_hidden_unit:
      op: mlp_norm.py:bad_last_hidden_unit
    bad_backward_mean_term:
      op: mlp_norm.py:bad_backward_mean_term
    bad_backward_bias_gain:
      op: mlp_norm.py:bad_backward_bias_gain
