# torch's other optimizers that have a built-in rule. Adam and AdamW are in adam.yaml.

sgd:
  optimizer: torch.optim.SGD
  reference: sgd
  args: {lr: 0.1, momentum: 0.9, foreach: false}
  intermediates: low
  steps: 3

sgd_nesterov_foreach:
  optimizer: torch.optim.SGD
  reference: sgd
  args: {lr: 0.1, momentum: 0.9, nesterov: true, foreach: true}
  intermediates: low
  steps: 3
  known:
    - kind: mutation
      reason: without weight decay, the momentum is added into .grad itself (see docs/findings.md)

sgd_fused:
  optimizer: torch.optim.SGD
  # With momentum, the first fault below also leaves the buffer unwritten, and its junk would bury every later step.
  reference: {rule: sgd, momentum: 0}
  args: {lr: 0.1, fused: true}
  steps: 3
  known:
    - dtype: [fp16, bf16]
      device: cpu
      where: numel >= 8
      kind: accuracy
      reason: the fused CPU kernel updates only the elements after its last whole vector (see docs/findings.md)
      link: https://github.com/pytorch/pytorch/issues/191763
    - &strides
      device: cpu
      layout: [transposed, strided, channels_last]
      kind: [accuracy, nonfinite, overwrite]
      reason: the fused CPU kernels ignore strides (see docs/findings.md)

adagrad:
  optimizer: torch.optim.Adagrad
  reference: adagrad
  intermediates: low
  steps: 3
  variants:
    loop: {foreach: false}
    fused: {fused: true}
  known:
    - &underflow
      dtype: fp16
      output: param
      kind: nonfinite
      where: not amplified
      reason: eps and the square of a small gradient both round to zero in fp16, so the step divides by zero
    - {<<: *strides, variant: fused}

rmsprop:
  optimizer: torch.optim.RMSprop
  reference: rmsprop
  intermediates: low
  steps: 3
  known: [*underflow]

nadam:
  optimizer: torch.optim.NAdam
  reference: nadam
  intermediates: low
  steps: 3
  known:
    - *underflow
    - dtype: [fp16, bf16]
      kind: resume
      reason: loading casts mu_product from fp32 to the parameter's dtype (see docs/findings.md)
