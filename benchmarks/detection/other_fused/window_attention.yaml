fused_window_attention:
  reference: window_attention.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    q: [4, 53, 24]
    k: [2, 53, 24]
    v: [2, 53, 24]
    q_weight: [24]
    k_weight: [24]
  variants:
    ok_torch:
      op: window_attention.py:ok_torch
    ok_flash:
      op: window_attention.py:ok_flash
    ok_packed_band:
      op: window_attention.py:ok_packed_band
    ok_two_pass:
      op: window_attention.py:ok_two_pass
    bad_first_tile_skipped:
      op: window_attention.py:bad_first_tile_skipped
    bad_window_leaks_at_tile_edge:
      op: window_attention.py:bad_window_leaks_at_tile_edge
    bad_norm_eps:
      op: window_attention.py:bad_norm_eps
    bad_backward_key_weight_gain:
      op: window_attention.py:bad_backward_key_weight_gain
