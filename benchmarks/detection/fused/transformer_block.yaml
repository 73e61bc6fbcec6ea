fused_transformer_block:
  reference: transformer_block.py:reference
  intermediates: low
  dtypes: [fp16, bf16]
  values: [normal, positive]
  layouts: [contiguous]
  inputs:
    x: [41, 32]
    norm1: {shape: [32], range: [0.5, 1.5]}
    wqkv: {shape: [32, 96], range: [-0.3, 0.3]}
    wo: {shape: [32, 32], range: [-0.3, 0.3]}
    norm2: {shape: [32], range: [0.5, 1.5]}
    up: {shape: [32, 64], range: [-0.3, 0.3]}
    down: {shape: [64, 32], range: [-0.2, 0.2]}
  variants:
    ok_torch:
      op: transformer_block.py:ok_torch
    ok_fp32:
      op: transformer_block.py:ok_fp32
    ok_kernels:
      op: transformer_block.py:ok_kernels
    ok_folded_norms:
      op: transformer_block.py:ok_folded_norms
    bad_scale:
      op: transformer_block.py:bad_scale
    bad_output_gain:
      op: transformer_block.py:bad_output_gain
    bad_backward_last_query_tile:
      op: transformer_block.py:bad_backward_last_query_tile
    bad_backward_norm_term:
      op: transformer_block.py:bad_backward_norm_term
