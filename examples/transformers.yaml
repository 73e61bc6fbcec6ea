# Hugging Face's attention implementations, each in a model of one layer, against `eager` in float64.
#   pip install transformers && harness run examples/transformers.yaml

llama: &model
  description: Causal, with grouped queries. The keys and values in its cache are judged too.
  requires: transformers
  module: small_transformers.py:eager
  variants: {eager: {}, sdpa: {module: small_transformers.py:sdpa}}
  init: {model_type: llama, num_key_value_heads: 2}
  inputs:
    inputs_embeds: {shape: [2, T, 32], keyword: true}
  sweep: {T: [7, 130]}
  # A whole model is judged tightly only on these values, and its first step copies the input.
  values: [normal, positive]
  layouts: contiguous

llama_padded:
  <<: *model
  inputs: &padded
    inputs_embeds: {shape: [2, T, 32], keyword: true}
    attention_mask: {shape: [2, T], keyword: true, holds: {mask: keep, min: 1}}
  outputs: {last_hidden_state: {undefined: small_transformers.py:padding}}

mistral_sliding_window:
  <<: *model
  init: {model_type: mistral, num_key_value_heads: 2, head_dim: 8, sliding_window: 4}

qwen3:
  <<: *model
  description: With norms on the queries and the keys.
  init: {model_type: qwen3, num_key_value_heads: 1, head_dim: 16}

bert_padded:
  <<: *model
  description: Bidirectional.
  init: {model_type: bert, max_position_embeddings: 130}
  inputs: *padded
  known:
    - device: cpu
      dtype: [fp16, bf16]
      output:
        - grad.embeddings.LayerNorm
        - grad.encoder.layer.0.attention.output.LayerNorm
        - grad.encoder.layer.0.output.LayerNorm
      kind: accuracy
      where: T > 7
      reason: the backward of torch's layer norm sums the rows in 16 bits (see docs/findings.md)
