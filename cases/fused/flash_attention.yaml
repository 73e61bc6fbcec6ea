fused_flash_attention:
  description: Causal attention with an online softmax, and a backward that computes the probabilities again.
  op: flash_attention.py:flash_attention
  backend: eager
  reference: flash_attention.py:flash_attention_reference
  inputs: {q: [1, 2, T, 16], k: [1, 2, T, 16], v: [1, 2, T, 16]}
  sweep: {T: [35]}   # two tiles and a part of one
  values: [normal, positive]
  layouts: [contiguous, transposed]
  tags: [fused]
