fused_split_kv_decode:
  description: One query attends to up to three splits of a cache, which are then merged.
  op: split_kv_decode.py:split_kv_decode
  backend: eager
  reference: split_kv_decode.py:split_kv_decode_reference
  inputs: {q: [2, 2, 1, 16], k: [2, 2, T, 16], v: [2, 2, T, 16]}
  backward: false
  sweep: {T: [35]}   # two tiles and a part of one
  values: [normal, positive]
  layouts: [contiguous, transposed]
  tags: [fused]
