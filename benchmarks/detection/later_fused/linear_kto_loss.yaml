fused_linear_kto_loss:
  reference: linear_kto_loss.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    x: [10, 53, 28]
    weight: [139, 28]
    frozen_logps: {shape: [10, 53], range: [-6.4, -4.4]}
    kl: {shape: [], range: [1, 3]}
  variants:
    ok_torch:
      op: linear_kto_loss.py:ok_torch
    ok_by_sequence:
      op: linear_kto_loss.py:ok_by_sequence
    ok_online:
      op: linear_kto_loss.py:ok_online
    ok_recomputed:
      op: linear_kto_loss.py:ok_recomputed
    bad_narrow_sequence_total:
      op: linear_kto_loss.py:bad_narrow_sequence_total
    bad_prompt_edge:
      op: linear_kto_loss.py:bad_prompt_edge
    bad_padded_column:
      op: linear_kto_loss.py:bad_padded_column
    bad_last_column_gradient:
      op: linear_kto_loss.py:bad_last_column_gradient
