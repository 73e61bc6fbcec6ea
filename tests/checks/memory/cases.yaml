forward: &doubled {op: memory_kernels.py:rounds_up, reference: memory_kernels.py:double, inputs: {x: [7, 7]}, values: normal}
backward: {<<: *doubled, op: memory_kernels.py:rounds_up_in_backward}
far: {<<: *doubled, op: memory_kernels.py:narrow_offsets, backward: false}
padding:
  op: memory_kernels.py:pools_padding
  reference: memory_kernels.py:pooled
  inputs: {x: [5, 6, 4], w: [5, 6], lengths: {data: [1, 6, 3, 2, 5], dtype: int64}}
  values: normal
  layouts: contiguous
padded_gradient:
  op: memory_kernels.py:weight_gradient_reads_padding
  reference: memory_kernels.py:squares_times
  inputs: {x: [3, 6], w: [6], lengths: {data: [6, 3, 2], dtype: int64}}
  values: normal
  layouts: contiguous
leak:
  op: memory_kernels.py:shares_maximum
  reference: memory_kernels.py:softmax
  inputs: {x: [6, 9]}
  values: [normal, offset]
  layouts: contiguous
