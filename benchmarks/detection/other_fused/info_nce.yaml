fused_info_nce:
  reference: info_nce.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    images: [37, 40]
    texts: [37, 40]
    log_scale: {shape: [], range: [1, 2.7]}
  variants:
    ok_torch:
      op: info_nce.py:ok_torch
    ok_square_tiles:
      op: info_nce.py:ok_square_tiles
    ok_ring:
      op: info_nce.py:ok_ring
    ok_fixed_shift:
      op: info_nce.py:ok_fixed_shift
    bad_column_rescale:
      op: info_nce.py:bad_column_rescale
    bad_padding_negatives:
      op: info_nce.py:bad_padding_negatives
    bad_no_epsilon:
      op: info_nce.py:bad_no_epsilon
    bad_backward_scale_gain:
      op: info_nce.py:bad_backward_scale_gain
