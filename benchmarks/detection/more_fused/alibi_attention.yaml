fused_alibi_attention:
  reference: alibi_attention.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    q: [4, 37, 24]
    k: [4, 37, 24]
    v: [4, 37, 24]
  variants:
    ok_torch:
      op: alibi_attention.py:ok_torch
    ok_flash:
      op: alibi_attention.py:ok_flash
    ok_key_bias:
      op: alibi_attention.py:ok_key_bias
    ok_query_blocks:
      op: alibi_attention.py:ok_query_blocks
    bad_distance_saturates:
      op: alibi_attention.py:bad_distance_saturates
    bad_backward_last_slope:
      op: alibi_attention.py:bad_backward_last_slope
    bad_backward_last_query:
      op: alibi_attention.py:bad_backward_last_query
    bad_backward_query_gain:
      op: alibi_attention.py:bad_backward_query_gain
