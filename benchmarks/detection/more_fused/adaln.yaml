fused_adaln:
  reference: adaln.py:reference
  intermediates: low
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    x: [3, 21, 40]
    condition: [3, 24]
    w_condition: [120, 24]
    w: [40, 40]
  variants:
    ok_torch:
      op: adaln.py:ok_torch
    ok_fused:
      op: adaln.py:ok_fused
    ok_flat_rows:
      op: adaln.py:ok_flat_rows
    ok_folded:
      op: adaln.py:ok_folded
    bad_block_spans_samples:
      op: adaln.py:bad_block_spans_samples
    bad_unbiased_variance:
      op: adaln.py:bad_unbiased_variance
    bad_backward_mean_term:
      op: adaln.py:bad_backward_mean_term
    bad_backward_weight_gain:
      op: adaln.py:bad_backward_weight_gain
