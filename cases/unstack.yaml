unstack:
  description: Unstacking only moves data, so it is bit-exact both ways.
  op: torch.unbind
  reference: harness.references.movement:unstack
  inputs: {x: $shape}
  args: {dim: $axis}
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
  # Moving data does not depend on its scale: these bring small values, large ones and both zeros.
  values: [normal, wide, zeros]
  tolerance: exact
  examples:
    - inputs: {x: [[1, 2, 3], [4, 5, 6]]}
      args: {dim: 1}
      upstream: [[7, 8], [9, 10], [11, 12]]
      expect: {out: [[1, 4], [2, 5], [3, 6]], grad.x: [[7, 9, 11], [8, 10, 12]]}
    - inputs: {x: []}
      args: {dim: 1}
      raises: IndexError
