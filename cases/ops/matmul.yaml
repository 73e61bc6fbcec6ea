matmul: {op: torch.matmul, reference: harness.references.products:matmul, inputs: {a: [M, K], b: [K, N]}}

linear:
  op: F.linear
  reference: harness.references.products:linear
  inputs: {x: [B, K], w: [9, K], b: [9]}
  known:
    - device: cuda
      dtype: [fp16, bf16]
      output: out
      where: K > 130
      kind: accuracy
      max_ratio: 64
      reason: a long product with a bias is rounded twice, even without reduced-precision reductions (see docs/findings.md)

bmm: {op: torch.bmm, reference: harness.references.products:matmul, inputs: {a: [2, 5, K], b: [2, K, 9]}}
addmm: {op: torch.addmm, inputs: {c: [5, 9], a: [5, K], b: [K, 9]}, args: &factors {beta: 0.5, alpha: 0.3}}
baddbmm: {op: torch.baddbmm, inputs: {c: [2, 5, 9], a: [2, 5, K], b: [2, K, 9]}, args: *factors}
mv: {op: torch.mv, inputs: {a: [M, K], v: [K]}}
dot: {op: torch.dot, inputs: {a: [K], b: [K]}}
outer: {op: torch.outer, inputs: {a: [N], b: [5]}}
einsum: {op: torch.einsum, inputs: {q: [2, 5, D], k: [2, 3, D]}, call: ["bid,bjd->bij", q, k]}
