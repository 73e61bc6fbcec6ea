# `make third-party` installs these libraries. Without them, the cases are skipped.

lightly_lars:
  requires: lightly.utils.lars
  optimizer: lightly.utils.lars:LARS
  reference: {rule: lars, always_adapt: false, zero_grad: no_decay}
  rename: {trust_coef: trust_coefficient}
  args: {lr: 0.1, momentum: 0.9, weight_decay: 1e-4}
  intermediates: low
  steps: 3
  tags: third_party

pytorch_optimizer_lars:
  requires: pytorch_optimizer
  optimizer: pytorch_optimizer:LARS
  reference: {rule: lars, eps: 0, adapt_vectors: false, zero_grad: ratio, first_buffer: dampened}
  rename: {trust_coef: trust_coefficient}
  args: {lr: 0.1, weight_decay: 1e-4}
  mutates: grad
  intermediates: low
  steps: 3
  tags: third_party

pytorch_optimizer_lamb:
  requires: pytorch_optimizer
  optimizer: pytorch_optimizer:Lamb
  reference:
    {rule: lamb, bias_correction: false, debias_lr: true, decay: decoupled, max_weight_norm: 10, eps_in_ratio: true}
  intermediates: low
  known:
    - &shared_count
      where: scenario == 'missing_gradients'
      kind: accuracy
      reason: one step count serves a whole group, so a parameter that skipped a step gets the wrong bias correction
    - dtype: fp16
      kind: nonfinite
      where: not amplified
      reason: the square of a small gradient rounds to zero in fp16, and 1 / eps then overflows
  steps: 3
  tags: third_party

pytorch_optimizer_lion:
  requires: pytorch_optimizer
  optimizer: pytorch_optimizer:Lion
  reference: lion
  intermediates: low
  steps: 3
  tags: third_party

optimi_adamw_kahan:
  requires: optimi
  optimizer: optimi:AdamW
  reference: third_party.py:debiased_adamw
  args: {lr: 1e-3}
  mutates: grad
  intermediates: low
  known:
    - *shared_count
    - device: cuda
      layout: [transposed, strided, channels_last]
      kind: [accuracy, nonfinite, overwrite]
      reason: its Triton kernel ignores strides (see docs/findings.md)
  steps: 20
  tags: third_party

torchao_adamw_stochastic:
  requires: torchao.optim
  optimizer: third_party.py:torchao_adamw
  reference: adamw
  args: {bf16_stochastic_round: true}
  rounding: stochastic
  known:
    - device: lazy
      kind: exception
      where: scenario == 'ranks'
      reason: its rounding reads a float's bits, which lazy tensors of rank 0 do not allow
  dtypes: bf16
  steps: 20
  tags: third_party
