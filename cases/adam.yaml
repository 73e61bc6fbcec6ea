adam:
  optimizer: torch.optim.Adam
  reference: adam
  args: {lr: 1e-3}
  variants: &forms
    loop: {foreach: false, intermediates: low}
    foreach: {foreach: true, intermediates: low}
    fused: {fused: true}
  known: &faults
    - dtype: fp16
      variant: [loop, foreach]
      output: param
      kind: nonfinite
      reason: >-
        eps = 1e-8 and the square of a small gradient both round to zero in fp16, so the step divides by zero
        (see docs/findings.md)
      where: not amplified
      link: https://github.com/pytorch/pytorch/issues/147437
    - variant: fused
      device: cpu
      layout: [transposed, strided, channels_last]
      kind: [accuracy, nonfinite, overwrite]
      reason: the fused CPU kernels ignore strides (see docs/findings.md)

adamw:
  optimizer: torch.optim.AdamW
  reference: adamw
  args: {lr: 1e-3}
  steps: 3
  variants: *forms
  known: *faults
  examples:
    - {inputs: {param: [1], grad: [1e-6]}, args: {lr: 0.1, weight_decay: 0}, expect: [0.9009900990], rtol: 1e-10}
    - {inputs: {param: [1], grad: [1]}, args: {lr: 0.1, weight_decay: 0.1}, steps: 3, expect: [0.6732890030], rtol: 1e-10}
