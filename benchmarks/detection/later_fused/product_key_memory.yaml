fused_product_key_memory:
  reference: product_key_memory.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    query: [397, 2, 24]
    keys: [2, 23, 24]
    values: [529, 20]
  variants:
    ok_torch:
      op: product_key_memory.py:ok_torch
    ok_streamed:
      op: product_key_memory.py:ok_streamed
    ok_bag:
      op: product_key_memory.py:ok_bag
    ok_scattered:
      op: product_key_memory.py:ok_scattered
    bad_narrow_scores:
      op: product_key_memory.py:bad_narrow_scores
    bad_short_candidates:
      op: product_key_memory.py:bad_short_candidates
    bad_last_token_values:
      op: product_key_memory.py:bad_last_token_values
    bad_key_gain:
      op: product_key_memory.py:bad_key_gain
