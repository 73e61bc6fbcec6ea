softmax: {op: F.softmax, reference: harness.references.losses:softmax, inputs: {x: [B, D]}, args: {dim: -1}}

softmax_dim0:
  op: F.softmax
  reference: harness.references.losses:softmax
  inputs: {x: [D, 19]}
  args: {dim: 0}
  intermediates: low

log_softmax:
  op: F.log_softmax
  reference: harness.references.losses:log_softmax
  inputs: {x: [3, D]}
  args: {dim: -1}
  intermediates: low

cross_entropy:
  op: F.cross_entropy
  reference: harness.references.losses:cross_entropy
  inputs: {logits: [B, C], target: {shape: [B], integers: [0, C]}}
  intermediates: low
  known:
    - &overflow
      dtype: fp16
      output: out
      kind: nonfinite
      reason: the sum is held in fp16 before it is divided (see docs/findings.md)

cross_entropy_smoothed:
  op: F.cross_entropy
  reference: harness.references.losses:cross_entropy
  inputs: {logits: [3, C], target: {shape: [3], integers: [0, C]}}
  args: {label_smoothing: 0.1}
  intermediates: low
  known: [*overflow]

nll_loss:
  op: F.nll_loss
  reference: harness.references.losses:nll_loss
  inputs: {log_probs: [B, 5], target: {shape: [B], integers: [0, 5]}}
  known:
    - dtype: [fp16, bf16]
      output: out
      kind: [accuracy, nonfinite]
      device: cpu
      reason: the rows are summed in 16 bits (see docs/findings.md)

mse_loss:
  op: F.mse_loss
  reference: harness.references.losses:mse_loss
  inputs: &pair {x: [N], target: [N]}
  intermediates: low
  known:
    - {<<: *overflow, values: large, intermittent: true, reason: the squares are held in fp16 (see docs/findings.md)}

l1_loss: {op: F.l1_loss, inputs: *pair, intermediates: low}
smooth_l1_loss: {op: F.smooth_l1_loss, inputs: *pair, intermediates: low}
huber_loss: {op: F.huber_loss, inputs: *pair, intermediates: low}

binary_cross_entropy:
  op: F.binary_cross_entropy
  inputs: {p: {shape: [N], range: [0, 1]}, target: &label {shape: [N], range: [0, 1], grad: false}}
  intermediates: low
  known:
    - dtype: fp16
      output: grad
      kind: nonfinite
      reason: its eps of 1e-12 is zero in fp16 (see docs/findings.md)

binary_cross_entropy_with_logits:
  op: F.binary_cross_entropy_with_logits
  reference: harness.references.losses:binary_cross_entropy_with_logits
  inputs: {logits: [N], target: *label}
  intermediates: low

kl_div:
  op: F.kl_div
  inputs: {log_probs: [3, N], target: {<<: *label, shape: [3, N]}}
  args: {reduction: batchmean}
  intermediates: low
