# torchao's quantised linear layers, against the same layer in float64 with the values that its weight stands for.
#   pip install torchao && harness run examples/torchao.yaml

int8_weights_in_groups: &layer
  requires: torchao
  module: quantised_layers.py:linear
  init: &sizes {config: int8_groups, in_features: 128, out_features: 48}
  inputs: {x: [B, 128]}
  sweep: {B: {max: 130}}

int8_weights:
  <<: *layer
  init: {<<: *sizes, config: int8}
  known: &overflow
    - dtype: fp16
      values: [offset, large, wide]
      output: out
      kind: [nonfinite, accuracy]
      reason: the product is rounded to fp16 before the weight's scale is applied (see docs/findings.md)

int4_weights_in_groups:
  <<: *layer
  init: {<<: *sizes, config: int4_groups}

fp8_weights:
  <<: *layer
  init: {<<: *sizes, config: fp8}

int8_activations_by_int8_weights:
  <<: *layer
  init: {<<: *sizes, config: int8_by_int8}
  known: *overflow

int8_activations_by_int4_weights:
  <<: *layer
  init: {<<: *sizes, config: int8_by_int4}
