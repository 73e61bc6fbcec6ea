weight_norm_triton:
  description: A fused Triton kernel, compiled on CUDA and interpreted on the CPU, beside torch's and the plain formula.
  backend: eager
  requires: triton
  reference: harness.references.weight_norm:weight_norm_and_norms
  # The interpreter takes tens of milliseconds a sample. The wrapper copies what is not contiguous, so one such layout
  # each is enough. A shifted v reaches the kernel as it is, misaligned.
  inputs:
    v: {shape: $v, layouts: [contiguous, transposed, shifted]}
    g: {shape: $g, layouts: [contiguous, strided]}
  args: {dim: $dim}
  sweep:
    - {v: [N, K], g: [N, 1], dim: 0}
    - {v: [3, K, 5], g: [1, 1, 5], dim: 2}
  outputs: {w: {}, norms: {dtype: fp32}}
  variants:
    # The backward reads fp32 norms, so it can promise as much as the forward.
    triton: {op: weight_norm_triton.py:weight_norm, intermediates: fp32}
    torch: {op: weight_norm_baselines.py:builtin}
    plain: {op: weight_norm_baselines.py:plain, intermediates: low}
  known:
    - dtype: fp16
      variant: plain
      kind: nonfinite
      values: [tiny, wide]
      reason: g / n and g / n**2 overflow fp16 where the norm n is small (see docs/findings.md)
    - dtype: fp16
      variant: plain
      output: grad
      kind: nonfinite
      values: [large, offset]
      where: K > 4099
      reason: the backward's sum over a long slice overflows fp16 (see docs/findings.md)
    - dtype: fp16
      variant: plain
      output: [w, grad]
      kind: accuracy
      values: large
      where: K > 4099
      reason: the norm of a long slice overflows fp16, and the result is zero (see docs/findings.md)
  examples:
    - inputs: {v: [[3, 4]], g: [[2]]}
      args: {dim: 0}
      upstream: {w: [[1, 0]]}
      expect: {w: [[1.2, 1.6]], norms: [[5]], grad.g: [[0.6]], grad.v: [[0.256, -0.192]]}
    - inputs: {v: [[3], [4]], g: [[2]]}
      args: {dim: 1}
      upstream: {w: [[1], [0]]}
      expect: {w: [[1.2], [1.6]], norms: [[5]], grad.g: [[0.6]], grad.v: [[0.256], [-0.192]]}
