fused_linear_cross_entropy:
  reference: linear_cross_entropy.py:reference
  intermediates: low
  dtypes: [fp16, bf16]
  values: [normal, positive]
  layouts: [contiguous]
  inputs:
    x: [51, 32]
    w: [219, 32]
    target: {shape: [51], integers: [0, 219]}
  variants:
    ok_torch:
      op: linear_cross_entropy.py:ok_torch
    ok_fp32:
      op: linear_cross_entropy.py:ok_fp32
    ok_streamed:
      op: linear_cross_entropy.py:ok_streamed
    ok_token_chunks:
      op: linear_cross_entropy.py:ok_token_chunks
    bad_last_vocabulary_tile:
      op: linear_cross_entropy.py:bad_last_vocabulary_tile
    bad_missed_rescale:
      op: linear_cross_entropy.py:bad_missed_rescale
    bad_backward_no_z_loss:
      op: linear_cross_entropy.py:bad_backward_no_z_loss
    bad_backward_last_token:
      op: linear_cross_entropy.py:bad_backward_last_token
