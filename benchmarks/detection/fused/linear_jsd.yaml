fused_linear_jsd:
  reference: linear_jsd.py:reference
  intermediates: low
  dtypes: [fp16, bf16]
  values: [normal, positive]
  layouts: [contiguous]
  inputs:
    x: [47, 32]
    w: [75, 32]
    teacher: {shape: [47, 75], grad: false}
  variants:
    ok_torch:
      op: linear_jsd.py:ok_torch
    ok_fp32:
      op: linear_jsd.py:ok_fp32
    ok_gradient_in_forward:
      op: linear_jsd.py:ok_gradient_in_forward
    ok_entropies:
      op: linear_jsd.py:ok_entropies
    bad_last_vocabulary_tile:
      op: linear_jsd.py:bad_last_vocabulary_tile
    bad_loss_gain:
      op: linear_jsd.py:bad_loss_gain
    bad_backward_row_term:
      op: linear_jsd.py:bad_backward_row_term
    bad_backward_last_chunk:
      op: linear_jsd.py:bad_backward_last_chunk
