# torch's other dense optimizers, each in every form that it has. Adam and AdamW are in adam.yaml.

sgd:
  optimizer: torch.optim.SGD
  reference: sgd
  args: {lr: 0.1, momentum: 0.9}
  intermediates: low
  steps: 3
  variants: &forms {loop: {foreach: false}, foreach: {foreach: true}}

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
  variants: {<<: *forms, fused: {fused: true}}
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
  variants: *forms
  known: [*underflow]

nadam:
  optimizer: torch.optim.NAdam
  reference: nadam
  intermediates: low
  steps: 3
  variants: *forms
  known:
    - *underflow
    - dtype: [fp16, bf16]
      kind: resume
      reason: loading casts mu_product from fp32 to the parameter's dtype (see docs/findings.md)

radam:
  description: It adapts from the sixth step on.
  optimizer: torch.optim.RAdam
  reference: radam
  intermediates: low
  steps: 8
  variants: *forms
  known: [*underflow]

adamax:
  optimizer: torch.optim.Adamax
  reference: adamax
  intermediates: low
  steps: 3
  variants: *forms
  known: [*underflow]

adadelta:
  optimizer: torch.optim.Adadelta
  reference: adadelta
  intermediates: low
  steps: 3
  variants: *forms

adafactor:
  optimizer: torch.optim.Adafactor
  reference: adafactor
  intermediates: low
  steps: 3
  variants: *forms
  known:
    - dtype: fp16
      output: param
      kind: accuracy
      where: rank > 1
      reason: the product of the row and column variances leaves fp16's range (see docs/findings.md)

rprop:
  optimizer: torch.optim.Rprop
  reference: rprop
  intermediates: low
  steps: 3
  variants: *forms
  known:
    - &small
      dtype: fp16
      kind: accuracy
      values: wide
      reason: the product of two small gradients is zero in fp16, so their signs go unread (see docs/findings.md)
    - {<<: *small, values: normal, where: scenario == 'spike'}

asgd:
  description: With t0 = 1, the averaging starts within the run.
  optimizer: torch.optim.ASGD
  reference: asgd
  args: {t0: 1, lambd: 0.1}
  intermediates: low
  steps: 5
  variants: *forms
  known:
    - dtype: [fp16, bf16]
      kind: resume
      reason: loading casts eta and mu from fp32 to the parameter's dtype (see docs/findings.md)

muon:
  description: The bound grows with each Newton-Schulz step in bf16, and says nothing after five. Each step is the same code.
  optimizer: torch.optim.Muon
  reference: muon
  args: {ns_steps: 1}
  params: [[5, 17], [19, 4]]
  intermediates: low
  steps: 3

lbfgs:
  description: It calls its closure itself, so it is checked as an op, by where three steps take it on a quadratic.
  op: lbfgs.py:three_steps
  backend: eager
  reference: lbfgs.py:two_loop_recursion
  inputs: {start: [N], curvature: {shape: [N], range: [0.5, 4]}}
  values: [normal, offset]
  layouts: contiguous
  sweep: {N: {min: 7}}
  intermediates: low
  backward: false
  known:
    - dtype: fp16
      kind: nonfinite
      where: N > 130
      reason: the first step is tiny, and 1 / (y . s) then overflows fp16 (see docs/findings.md)
    - dtype: [fp16, bf16]
      kind: accuracy
      where: N > 256
      reason: the first step is under half an ulp of many elements, so the curvature is misjudged (see docs/findings.md)
