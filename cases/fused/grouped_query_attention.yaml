fused_grouped_query_attention:
  description: Causal flash attention in which two query heads share each head of keys and values.
  op: grouped_query_attention.py:grouped_query_attention
  backend: eager
  reference: grouped_query_attention.py:grouped_query_attention_reference
  inputs: {q: [1, 4, T, 16], k: [1, 2, T, 16], v: [1, 2, T, 16]}
  sweep: {T: [35]}   # two tiles and a part of one
  values: [normal, positive]
  layouts: [contiguous, transposed]
  tags: [fused]
