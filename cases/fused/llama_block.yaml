fused_llama_block:
  description: A whole transformer block, with two query heads that share one head of keys and values.
  op: llama_block.py:llama_block
  backend: eager
  reference: llama_block.py:llama_block_reference
  inputs:
    x: [T, 32]
    attention_norm: {shape: [32], range: [0.5, 1.5]}
    # Weights within about 1 / sqrt(fan-in) keep the activations near 1.
    w_qkv: {shape: [64, 32], range: [-0.18, 0.18]}
    w_out: {shape: [32, 32], range: [-0.18, 0.18]}
    mlp_norm: {shape: [32], range: [0.5, 1.5]}
    w_gate: {shape: [40, 32], range: [-0.18, 0.18]}
    w_up: {shape: [40, 32], range: [-0.18, 0.18]}
    w_down: {shape: [32, 40], range: [-0.16, 0.16]}
  args: {heads: 2}
  sweep: {T: [35]}   # two tiles and a part of one
  values: [normal, positive]
  layouts: [contiguous, transposed]
  tags: [fused]
