fused_mixture_of_experts:
  description: Each token goes to two of four SwiGLU experts.
  op: mixture_of_experts.py:mixture_of_experts
  backend: eager
  reference: mixture_of_experts.py:mixture_of_experts_reference
  inputs:
    x: [T, 16]
    # Weights within about 2 / sqrt(fan-in) keep the activations near 1.
    w_router: {shape: [4, 16], range: [-0.5, 0.5]}
    w_gate: {shape: [4, 24, 16], range: [-0.5, 0.5]}
    w_up: {shape: [4, 24, 16], range: [-0.5, 0.5]}
    w_down: {shape: [4, 16, 24], range: [-0.4, 0.4]}
  args: {top_k: 2}
  sweep: {T: [35]}   # two tiles and a part of one
  values: [normal, positive]
  layouts: [contiguous, transposed]
  tags: [fused]
