fused_gated_linear_attention:
  description: Linear attention with a forget gate for each key channel, in chunks.
  op: gated_linear_attention.py:gated_linear_attention
  backend: eager
  reference: gated_linear_attention.py:gated_linear_attention_reference
  inputs:
    q: [1, 2, T, 16]
    # Small keys keep the state near 1.
    k: {shape: [1, 2, T, 16], range: [-0.5, 0.5]}
    v: [1, 2, T, 16]
    # Gates near 1, so that the state still matters a chunk later.
    log_gate: {shape: [1, 2, T, 16], range: [-0.25, 0]}
  sweep: {T: [35]}   # two tiles and a part of one
  values: [normal, positive]
  layouts: [contiguous, transposed]
  tags: [fused]
