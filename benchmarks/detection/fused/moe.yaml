fused_moe:
  reference: moe.py:reference
  intermediates: low
  dtypes: [fp16, bf16]
  values: [normal, positive]
  layouts: [contiguous]
  inputs:
    x: [59, 32]
    logits: [59, 4]
    up: [4, 32, 48]
    down: [4, 48, 32]
  variants:
    ok_torch:
      op: moe.py:ok_torch
    ok_fp32:
      op: moe.py:ok_fp32
    ok_grouped:
      op: moe.py:ok_grouped
    ok_gathered_weights:
      op: moe.py:ok_gathered_weights
    bad_capacity:
      op: moe.py:bad_capacity
    bad_gate_gain:
      op: moe.py:bad_gate_gain
    bad_backward_overwrite:
      op: moe.py:bad_backward_overwrite
    bad_backward_weight_gain:
      op: moe.py:bad_backward_weight_gain
