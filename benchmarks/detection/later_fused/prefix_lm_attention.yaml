fused_prefix_lm_attention:
  reference: prefix_lm_attention.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    q: [1, 4, 91, 40]
    k: [1, 2, 91, 40]
    v: [1, 2, 91, 40]
  variants:
    ok_torch:
      op: prefix_lm_attention.py:ok_torch
    ok_online:
      op: prefix_lm_attention.py:ok_online
    ok_per_document:
      op: prefix_lm_attention.py:ok_per_document
    ok_recompute:
      op: prefix_lm_attention.py:ok_recompute
    bad_long_prefix:
      op: prefix_lm_attention.py:bad_long_prefix
    bad_tail_rescale:
      op: prefix_lm_attention.py:bad_tail_rescale
    bad_narrow_lse:
      op: prefix_lm_attention.py:bad_narrow_lse
    bad_tail_lse_grad:
      op: prefix_lm_attention.py:bad_tail_lse_grad
