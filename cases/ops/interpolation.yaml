interpolate_nearest: {op: F.interpolate, inputs: &image {x: [1, 2, H, 3]}, args: {scale_factor: 2}, sweep: &short {H: {max: 130}}}

interpolate_linear:
  op: F.interpolate
  inputs: {x: [1, 2, L]}
  args: {scale_factor: 1.5, mode: linear}
  intermediates: low

interpolate_bilinear:
  op: F.interpolate
  inputs: *image
  args: {scale_factor: 1.5, mode: bilinear}
  sweep: *short
  intermediates: low

interpolate_bicubic:
  op: F.interpolate
  inputs: *image
  args: {scale_factor: 1.5, mode: bicubic}
  sweep: *short
  intermediates: low
  known:
    - device: cuda
      dtype: [fp16, bf16]
      output: grad
      kind: accuracy
      max_ratio: 8
      intermittent: true
      reason: overlapping windows are added in 16 bits (see docs/findings.md)

interpolate_antialiased:
  op: F.interpolate
  inputs: *image
  args: {size: [3, 2], mode: bilinear, antialias: true}
  sweep: *short
  intermediates: low

grid_sample:
  op: F.grid_sample
  inputs: {x: [1, 2, 5, 4], grid: {shape: [1, H, 2, 2], range: [-1.25, 1.25]}}
  args: {align_corners: false}
  sweep: *short
  intermediates: low
