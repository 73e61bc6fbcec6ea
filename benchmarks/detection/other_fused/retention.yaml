fused_retention:
  reference: retention.py:reference
  intermediates: low
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    q: [3, 53, 24]
    k: [3, 53, 24]
    v: [3, 53, 20]
    gate: [3, 53, 20]
    weight: [3, 20]
  variants:
    ok_torch:
      op: retention.py:ok_torch
    ok_chunkwise:
      op: retention.py:ok_chunkwise
    ok_recurrent:
      op: retention.py:ok_recurrent
    ok_parallel:
      op: retention.py:ok_parallel
    bad_state_decay_off_by_one:
      op: retention.py:bad_state_decay_off_by_one
    bad_missing_scale:
      op: retention.py:bad_missing_scale
    bad_variance_counts_padding:
      op: retention.py:bad_variance_counts_padding
    bad_backward_weight_tail:
      op: retention.py:bad_backward_weight_tail
