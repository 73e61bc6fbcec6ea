fused_add_rms_norm:
  description: A residual add and RMSNorm, with the weight's gradient from fp32 partial sums.
  op: add_rms_norm.py:add_rms_norm
  backend: eager
  reference: add_rms_norm.py:add_rms_norm_reference
  inputs: {x: [T, 40], residual: [T, 40], weight: {shape: [40], range: [0.5, 1.5]}}
  outputs: [out, new_residual]
  sweep: {T: [35]}   # two tiles and a part of one
  values: [normal, positive]
  layouts: [contiguous, transposed]
  tags: [fused]
