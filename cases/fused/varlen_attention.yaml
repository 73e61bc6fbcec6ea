fused_varlen_attention:
  description: Causal flash attention over three packed sequences.
  op: varlen_attention.py:varlen_attention
  backend: eager
  reference: varlen_attention.py:varlen_attention_reference
  inputs:
    q: [T, 2, 16]
    k: [T, 2, 16]
    v: [T, 2, 16]
    cu_seqlens: {shape: [4], holds: {cu_seqlens: T}}
  sweep: {T: [35]}   # two tiles and a part of one
  values: [normal, positive]
  layouts: [contiguous, transposed]
  tags: [fused]
