layer_norm:
  op: F.layer_norm
  reference: harness.references.norms:layer_norm
  inputs: {x: [B, D], w: [D], b: [D]}
  call: [x, [$D], w, b]
  known:
    - dtype: [fp16, bf16]
      output: [grad.w, grad.b]
      kind: accuracy
      device: cpu
      where: B > 4
      reason: the backward sums the rows in 16 bits (see docs/findings.md)

rms_norm:
  op: F.rms_norm
  reference: harness.references.norms:rms_norm
  inputs: {x: [B, D], w: [D]}
  call: [x, [$D], w]
  args: {eps: 1e-6}

group_norm:
  op: F.group_norm
  reference: harness.references.norms:group_norm
  inputs: &image {x: [2, 4, H, 3], w: [4], b: [4]}
  call: [x, 2, w, b]
  intermediates: low
  known:
    - device: cpu
      layout: channels_last
      values: [offset, constant]
      kind: accuracy
      reason: in channels_last, the variance is taken in one pass (see docs/findings.md)

instance_norm:
  op: F.instance_norm
  inputs: *image
  call: [x, null, null, w, b]
  intermediates: low

batch_norm:
  op: F.batch_norm
  reference: harness.references.norms:batch_norm
  inputs: *image
  call: [x, null, null, w, b]
  args: {training: true}
  intermediates: low
  known:
    - &partial_sums
      device: cuda
      dtype: [fp16, bf16]
      output: [grad.w, grad.b]
      kind: [accuracy, nonfinite]
      reason: the backward rounds its partial sums to 16 bits (see docs/findings.md)

batch_norm_eval:
  op: F.batch_norm
  reference: harness.references.norms:batch_norm
  inputs:
    x: [2, 4, H, 3]
    mean: {shape: [4], grad: false, layouts: contiguous}
    var: {shape: [4], grad: false, layouts: contiguous, range: [0, inf]}
    w: [4]
    b: [4]
  intermediates: low
  known: [*partial_sums]

normalize:
  op: F.normalize
  inputs: {x: [3, D]}
  intermediates: low
  known:
    - &underflow
      dtype: fp16
      values: zeros
      kind: nonfinite
      reason: its eps is zero in fp16, so a row of zeros gives NaN (see docs/findings.md)
    - dtype: fp16
      output: grad
      values: [tiny, wide]
      kind: nonfinite
      intermittent: true
      reason: a step of the backward formula overflows fp16, though the gradient does not (see docs/findings.md)

cosine_similarity:
  op: F.cosine_similarity
  inputs: {a: [3, D], b: [3, D]}
  intermediates: low
  known: [*underflow]
