fused_swiglu_mlp:
  description: A SwiGLU MLP that never stores its hidden activations.
  op: swiglu_mlp.py:swiglu_mlp
  backend: eager
  reference: swiglu_mlp.py:swiglu_mlp_reference
  inputs:
    x: [T, 24]
    # Weights within about 2 / sqrt(fan-in) keep the activations near 1.
    w_gate: {shape: [40, 24], range: [-0.4, 0.4]}
    w_up: {shape: [40, 24], range: [-0.4, 0.4]}
    w_down: {shape: [24, 40], range: [-0.3, 0.3]}
  sweep: {T: [35]}   # two tiles and a part of one
  values: [normal, positive]
  layouts: [contiguous, transposed]
  tags: [fused]
