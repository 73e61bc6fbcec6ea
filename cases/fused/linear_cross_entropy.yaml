fused_linear_cross_entropy:
  description: The output projection and the mean loss, a chunk of rows at a time.
  op: linear_cross_entropy.py:linear_cross_entropy
  backend: eager
  reference: linear_cross_entropy.py:linear_cross_entropy_reference
  inputs:
    x: [T, 24]
    # Weights within about 1 / sqrt(fan-in) keep the logits near 1.
    weight: {shape: [37, 24], range: [-0.2, 0.2]}
    target: {shape: [T], holds: {targets: 37, ignore_index: -1}}
  sweep: {T: [35]}   # two tiles and a part of one
  values: [normal, positive]
  layouts: [contiguous, transposed]
  tags: [fused]
