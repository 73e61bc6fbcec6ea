fused_sliding_window_attention:
  description: Causal flash attention over the last 20 keys, so that the window ends inside a tile.
  op: sliding_window_attention.py:sliding_window_attention
  backend: eager
  reference: sliding_window_attention.py:sliding_window_attention_reference
  inputs: {q: [1, 2, T, 16], k: [1, 2, T, 16], v: [1, 2, T, 16]}
  args: {window: 20}
  sweep: {T: [35]}   # two tiles and a part of one
  values: [normal, positive]
  layouts: [contiguous, transposed]
  tags: [fused]
