fused_linear_focal_loss:
  reference: linear_focal_loss.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    x: [333, 40]
    weight: [101, 40]
    bias: [101]
  variants:
    ok_torch:
      op: linear_focal_loss.py:ok_torch
    ok_token_chunks:
      op: linear_focal_loss.py:ok_token_chunks
    ok_online:
      op: linear_focal_loss.py:ok_online
    ok_early_gradients:
      op: linear_focal_loss.py:ok_early_gradients
    bad_last_rescale:
      op: linear_focal_loss.py:bad_last_rescale
    bad_focal_derivative:
      op: linear_focal_loss.py:bad_focal_derivative
    bad_narrow_bias_sum:
      op: linear_focal_loss.py:bad_narrow_bias_sum
    bad_counts_ignored:
      op: linear_focal_loss.py:bad_counts_ignored
