fused_delta_rule:
  description: DeltaNet's recurrence, in chunks.
  op: delta_rule.py:delta_rule
  backend: eager
  reference: delta_rule.py:delta_rule_reference
  inputs:
    q: [1, 2, T, 16]
    # No key's norm is over 1, which keeps the recurrence stable.
    k: {shape: [1, 2, T, 16], range: [-0.25, 0.25]}
    v: [1, 2, T, 16]
    beta: {shape: [1, 2, T], range: [0, 1]}
  sweep: {T: [19]}   # one chunk and a part of one
  values: [normal, positive]
  layouts: [contiguous, transposed]
  tags: [fused]
