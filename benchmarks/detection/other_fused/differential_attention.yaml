fused_differential_attention:
  reference: differential_attention.py:reference
  intermediates: low
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    q: [2, 2, 43, 12]
    k: [2, 2, 43, 12]
    v: [2, 43, 24]
    lam: {shape: [2], range: [0.2, 0.8]}
  variants:
    ok_torch:
      op: differential_attention.py:ok_torch
    ok_two_calls:
      op: differential_attention.py:ok_two_calls
    ok_split_keys:
      op: differential_attention.py:ok_split_keys
    ok_one_product:
      op: differential_attention.py:ok_one_product
    bad_shared_maximum:
      op: differential_attention.py:bad_shared_maximum
    bad_merge_reuses_first_lse:
      op: differential_attention.py:bad_merge_reuses_first_lse
    bad_output_gain:
      op: differential_attention.py:bad_output_gain
    bad_backward_shared_delta:
      op: differential_attention.py:bad_backward_shared_delta
