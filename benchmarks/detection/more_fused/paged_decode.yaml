fused_paged_decode:
  reference: paged_decode.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    q: {shape: [7, 6, 32], grad: false}
    k_cache: {shape: [13, 8, 32], grad: false}
    v_cache: {shape: [13, 8, 32], grad: false}
    page_table: {shape: [7, 5], integers: [0, 12]}
    lengths: {shape: [7], integers: [18, 39]}
  variants:
    ok_torch:
      op: paged_decode.py:ok_torch
    ok_online:
      op: paged_decode.py:ok_online
    ok_split_kv:
      op: paged_decode.py:ok_split_kv
    ok_two_passes:
      op: paged_decode.py:ok_two_passes
    bad_newest_token:
      op: paged_decode.py:bad_newest_token
    bad_last_page_rescale:
      op: paged_decode.py:bad_last_page_rescale
    bad_merge_base:
      op: paged_decode.py:bad_merge_base
    bad_output_gain:
      op: paged_decode.py:bad_output_gain
