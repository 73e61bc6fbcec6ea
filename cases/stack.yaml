stack:
  description: Stacking only moves data, so it is bit-exact both ways.
  op: torch.stack
  reference: harness.references.movement:stack
  inputs:
    tensors: {shape: $shape, count: $n}
  args: {dim: $axis}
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
  # Moving data does not depend on its scale: these bring small values, large ones and both zeros.
  values: [normal, wide, zeros]
  tolerance: exact
  examples:
    - inputs: {tensors: [[[1, 2]], [[3, 4]], [[5, 6]]]}
      args: {dim: 0}
      expect: [[[1, 2]], [[3, 4]], [[5, 6]]]
    - inputs: {tensors: [[1, 2], [3, 4]]}
      args: {dim: 1}
      upstream: [[5, 6], [7, 8]]
      expect: {out: [[1, 3], [2, 4]], grad.tensors: [[5, 7], [6, 8]]}
    - inputs: {tensors: {data: [[1, 1, 1], [0, 0, 0]], dtype: int64}}
      args: {dim: 0}
      expect: [[1, 1, 1], [0, 0, 0]]
    - description: a bare tensor is not a list of tensors
      inputs: {tensors: {data: [1, 2], count: null}}
      args: {dim: 0}
      raises: TypeError
