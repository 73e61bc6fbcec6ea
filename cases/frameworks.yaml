# Stack and unstack in Paddle and JAX, on the shapes of stack.yaml and unstack.yaml.

paddle_stack: &stack
  op: paddle.stack
  backend: paddle
  reference: harness.references.movement:stack
  inputs:
    tensors: {shape: $shape, count: $n}
  call: [tensors, $axis]
  sweep:
    - {shape: [5, 6, 7], n: 4, axis: 0}
    - {shape: [5, 6, 7], n: 8, axis: 0}
    - {shape: [5, 6, 7], n: 10, axis: 0}
    - {shape: [5, 6, 7], n: 4, axis: 1}
    - {shape: [5, 6, 7], n: 4, axis: 3}
    - {shape: [5, 6, 7], n: 4, axis: -1}
    - {shape: [5, 6, 7], n: 4, axis: -4}
    - {shape: [4, 2, 6], n: 1, axis: 0}
    - {shape: [1, 2], n: 3, axis: 0}
    - {shape: [2, 3], n: 3, axis: 1}
    - {shape: [], n: 2, axis: 0}
    - {shape: [], n: 4, axis: 0}
    - {shape: [1, 0], n: 2, axis: 0}
    - {shape: [0, 2], n: 3, axis: 0}
    - {shape: [N], n: 2, axis: -1}
  values: [normal, wide, zeros]
  tolerance: exact
  examples:
    - inputs: {tensors: [[1, 2], [3, 4]]}
      upstream: [[5, 6], [7, 8]]
      expect: {out: [[1, 2], [3, 4]], grad.tensors: [[5, 6], [7, 8]]}

jax_stack:
  <<: *stack
  op: jax.numpy.stack
  backend: jax

paddle_unstack: &unstack
  description: Paddle has no 16-bit unstack on the CPU. Its unbind does the same job.
  op: paddle.unstack
  backend: paddle
  reference: harness.references.movement:unstack
  inputs: {x: $shape}
  call: [x, $axis]
  sweep:
    - {shape: [5, 6, 7], axis: 0}
    - {shape: [5, 6, 7], axis: 1}
    - {shape: [5, 6, 7], axis: 2}
    - {shape: [5, 6, 7], axis: -1}
    - {shape: [5, 6, 7], axis: -3}
    - {shape: [4], axis: 0}
    - {shape: [0], axis: 0}
    - {shape: [5, 0], axis: 1}
    - {shape: [5, 0, 10], axis: 2}
    - {shape: [7, 11, 0], axis: 1}
    - {shape: [0, 11, 22], axis: -2}
    - {shape: [N, 2], axis: 1}
  values: [normal, wide, zeros]
  tolerance: exact

paddle_unbind:
  <<: *unstack
  description: What to use in place of unstack in 16 bits.
  op: paddle.unbind

jax_unstack:
  <<: *unstack
  description: JAX takes the axis only by keyword.
  op: frameworks.py:jax_unstack
  backend: jax
