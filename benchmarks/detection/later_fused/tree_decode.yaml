fused_tree_decode:
  reference: tree_decode.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    q: [2, 4, 7, 24]
    k_cache: [2, 2, 173, 24]
    v_cache: [2, 2, 173, 24]
    k_draft: [2, 2, 7, 24]
    v_draft: [2, 2, 7, 24]
  variants:
    ok_torch:
      op: tree_decode.py:ok_torch
    ok_split_merge:
      op: tree_decode.py:ok_split_merge
    ok_paged:
      op: tree_decode.py:ok_paged
    ok_two_pass:
      op: tree_decode.py:ok_two_pass
    bad_parent_only:
      op: tree_decode.py:bad_parent_only
    bad_last_cached:
      op: tree_decode.py:bad_last_cached
    bad_truncated_accumulator:
      op: tree_decode.py:bad_truncated_accumulator
    bad_draft_key_grad_gain:
      op: tree_decode.py:bad_draft_key_grad_gain
