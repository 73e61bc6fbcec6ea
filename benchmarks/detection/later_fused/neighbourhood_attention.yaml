fused_neighbourhood_attention:
  reference: neighbourhood_attention.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    q: [2, 11, 13, 20]
    k: [2, 11, 13, 20]
    v: [2, 11, 13, 20]
    bias: [2, 9, 9]
  variants:
    ok_torch:
      op: neighbourhood_attention.py:ok_torch
    ok_gathered:
      op: neighbourhood_attention.py:ok_gathered
    ok_window_rows:
      op: neighbourhood_attention.py:ok_window_rows
    ok_halo:
      op: neighbourhood_attention.py:ok_halo
    bad_corner_bias:
      op: neighbourhood_attention.py:bad_corner_bias
    bad_tail_rescale:
      op: neighbourhood_attention.py:bad_tail_rescale
    bad_narrow_statistic:
      op: neighbourhood_attention.py:bad_narrow_statistic
    bad_halo_edge:
      op: neighbourhood_attention.py:bad_halo_edge
