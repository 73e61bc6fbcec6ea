# On CUDA the bias is added to a result that is already rounded, so the cases with one promise only low.

conv1d:
  op: F.conv1d
  inputs: {x: [2, 3, L], w: [4, 3, 3], b: [4]}
  args: {padding: 1, stride: 2}
  intermediates: low
  known:
    # Whether torch takes oneDNN or its own kernel depends on the processor, and each has a fault.
    - &windows
      device: cpu
      dtype: [fp16, bf16]
      output: grad.x
      kind: [accuracy, nonfinite]
      intermittent: true
      reason: without oneDNN, overlapping windows are added in 16 bits (see docs/findings.md)
    - device: cpu
      dtype: [fp16, bf16]
      output: grad.w
      intermittent: true
      where: L == 1
      kind: [accuracy, nonfinite]
      reason: with AVX-512, the gradient of a tap that meets only padding is left unwritten (see docs/findings.md)

conv2d:
  op: F.conv2d
  reference: harness.references.products:conv2d
  inputs: {x: [2, C, H, 3], w: [4, C, 3, 3], b: [4]}
  args: {padding: 1}
  sweep: {C: {max: 130}, H: {max: 130}}
  intermediates: low
  known:
    - *windows
    - device: cuda
      dtype: fp16
      output: out
      values: [large, offset]
      kind: nonfinite
      intermittent: true
      reason: one of cuDNN's kernels gives zero for a result that overflows (see docs/findings.md)

conv2d_depthwise:
  op: F.conv2d
  inputs: {x: [2, 4, H, 3], w: [4, 1, 3, 3]}
  args: {padding: 1, groups: 4}
  known: [*windows]

conv3d:
  op: F.conv3d
  inputs: {x: [1, 2, D, 3, 3], w: [3, 2, 3, 3, 3]}
  args: {padding: 1}
  sweep: &short {D: {max: 130}}
  known: [*windows]

conv_transpose2d:
  op: F.conv_transpose2d
  inputs: {x: [2, 3, D, 3], w: [3, 4, 3, 3]}
  args: {stride: 2}
  sweep: *short
  known: [{<<: *windows, output: out}]

max_pool1d: {op: F.max_pool1d, inputs: &signal {x: [2, 3, L]}, args: &window {kernel_size: 3, stride: 2, padding: 1}}
max_pool2d: {op: F.max_pool2d, inputs: &image {x: [1, 3, H, 4]}, args: *window}

avg_pool1d:
  op: F.avg_pool1d
  inputs: *signal
  args: *window
  known:
    - &padding
      device: cuda
      output: grad
      layout: transposed
      kind: accuracy
      reason: in channels_last, the backward misplaces padded windows (see docs/findings.md)

avg_pool2d:
  op: F.avg_pool2d
  inputs: *image
  args: *window
  known: [{<<: *padding, layout: channels_last}]

adaptive_avg_pool2d: {op: F.adaptive_avg_pool2d, inputs: *image, args: &cells {output_size: [2, 3]}, intermediates: low}

adaptive_avg_pool3d:
  op: F.adaptive_avg_pool3d
  inputs: {x: [1, 2, D, 2, 2]}
  args: {output_size: [2, 1, 1]}
  known:
    - dtype: [fp16, bf16]
      output: out
      kind: [accuracy, nonfinite]
      device: cpu
      reason: a window is summed in 16 bits (see docs/findings.md)

adaptive_max_pool2d: {op: F.adaptive_max_pool2d, inputs: *image, args: *cells}
unfold: {op: F.unfold, inputs: *image, args: *window}
