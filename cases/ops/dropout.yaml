# Every sample has masks of its own to find, so these keep to a few sizes and suites.

dropout: &dropout
  op: F.dropout
  inputs: {x: [5, D]}
  args: {p: 0.1}
  sweep: {D: {max: 130}}
  values: [normal, zeros]

dropout_in_place:
  <<: *dropout
  args: {p: 0.5, inplace: true}
  mutates: x
  min_depth: standard

dropout2d:
  <<: *dropout
  op: F.dropout2d
  inputs: {x: [3, D, 2, 3]}
  args: {p: 0.3}

alpha_dropout:
  <<: *dropout
  op: F.alpha_dropout
  args: {p: 0.2, training: true}
  min_depth: standard

dropout_module:
  module: torch.nn.Dropout
  init: {p: 0.9}
  train: true
  inputs: {x: [5, 67]}
  values: [normal]
  min_depth: standard

attention_dropout:
  op: F.scaled_dot_product_attention
  inputs: {q: [1, 2, 19, 8], k: [1, 2, 19, 8], v: [1, 2, 19, 8]}
  args: {dropout_p: 0.2, is_causal: true}
  values: [normal, positive]
  layouts: [contiguous]
  known:
    - device: cuda
      dtype: [fp16, bf16]
      kind: mask
      reason: cuDNN's attention mostly drops the same keys for queries that are two apart (see docs/findings.md)
