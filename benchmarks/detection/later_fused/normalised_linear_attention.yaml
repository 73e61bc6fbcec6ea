fused_normalised_linear_attention:
  reference: normalised_linear_attention.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    q: [2, 3, 70, 12]
    k: [2, 3, 70, 12]
    v: [2, 3, 70, 20]
  variants:
    ok_torch:
      op: normalised_linear_attention.py:ok_torch
    ok_chunked:
      op: normalised_linear_attention.py:ok_chunked
    ok_quadratic:
      op: normalised_linear_attention.py:ok_quadratic
    ok_prefix_sums:
      op: normalised_linear_attention.py:ok_prefix_sums
    bad_edge_key:
      op: normalised_linear_attention.py:bad_edge_key
    bad_narrow_sums:
      op: normalised_linear_attention.py:bad_narrow_sums
    bad_exclusive_sum:
      op: normalised_linear_attention.py:bad_exclusive_sum
    bad_dropped_last_value:
      op: normalised_linear_attention.py:bad_dropped_last_value
