sum: {op: torch.sum, reference: harness.references.reductions:total, inputs: &matrix {x: [B, D]}, args: {dim: $dim}, sweep: {dim: [0, 1]}}
mean: {op: torch.mean, reference: harness.references.reductions:mean, inputs: *matrix, args: &last {dim: -1}}
var: {op: torch.var, reference: harness.references.reductions:variance, inputs: &rows {x: [3, D]}, args: *last}
std: {op: torch.std, inputs: *rows, args: *last}
vector_norm: {op: torch.linalg.vector_norm, reference: harness.references.reductions:vector_norm, inputs: *rows, args: *last}

logsumexp:
  op: torch.logsumexp
  reference: harness.references.reductions:logsumexp
  inputs: *rows
  args: *last
  intermediates: low
  known:
    - dtype: [fp16, bf16]
      output: grad
      kind: [accuracy, bias]
      reason: the backward exponentiates x minus the rounded result, and so magnifies its rounding (see docs/findings.md)

prod:
  op: torch.prod
  inputs: *rows
  args: *last
  sweep: &short {D: {max: 130}}
  intermediates: low
  known:
    - &range
      dtype: fp16
      kind: [accuracy, nonfinite]
      reason: partial products, and the result that the backward divides, leave fp16's range (see docs/findings.md)

amax: {op: torch.amax, inputs: *rows, args: *last}
amin: {op: torch.amin, inputs: *rows, args: *last}
max: {op: torch.max, inputs: *rows, args: *last, outputs: &picked {values: {}, indices: {indexes: x}}}
argmax: {op: torch.argmax, inputs: *rows, args: *last, outputs: {out: {indexes: x}}, backward: false}
median: {op: torch.median, inputs: *rows, args: *last, outputs: *picked}
topk: {op: torch.topk, inputs: *rows, args: {k: 2}, sweep: {D: {min: 2}}, outputs: *picked}
sort: {op: torch.sort, inputs: *rows, outputs: *picked}

cumsum:
  op: torch.cumsum
  inputs: *rows
  args: *last
  known:
    - &scan
      device: cuda
      dtype: [fp16, bf16]
      kind: [accuracy, nonfinite]
      reason: the scan keeps its running value in 16 bits (see docs/findings.md)

cumprod:
  op: torch.cumprod
  inputs: *rows
  args: *last
  sweep: *short
  intermediates: low
  known: [{<<: *range, output: grad, torch: <2.13}]

logcumsumexp:
  op: torch.logcumsumexp
  inputs: *rows
  args: *last
  known:
    - {<<: *scan, output: out}
    - <<: *scan
      output: grad.x
      kind: accuracy
      reason: the backward starts from the result of the scan, which keeps its running value in 16 bits (see docs/findings.md)
