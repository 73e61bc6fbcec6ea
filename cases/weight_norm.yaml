weight_norm:
  description: torch's weight norm, which is fused over the first and the last dim, beside the plain formula.
  backend: eager
  reference: harness.references.weight_norm:weight_norm
  inputs: {v: $v, g: $g}
  args: {dim: $dim}
  sweep:
    - {v: [N, K], g: [N, 1], dim: 0}
    - {v: [3, 5, N], g: [1, 1, N], dim: 2}
  variants:
    fused: {op: weight_norm.py:builtin}
    plain: {op: weight_norm.py:plain, intermediates: low}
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
      values: large
      where: K > 4099
      reason: the backward's sum over a long slice overflows fp16 (see docs/findings.md)
  examples:
    - inputs: {v: [[3, 4]], g: [[2]]}
      args: {dim: 0}
      upstream: [[1, 0]]
      expect: {out: [[1.2, 1.6]], grad.g: [[0.6]], grad.v: [[0.256, -0.192]]}

weight_norm_unfused:
  description: A middle dim, and no dim. torch has no fused kernel for these.
  backend: eager
  reference: harness.references.weight_norm:weight_norm
  inputs: {v: $v, g: $g}
  args: {dim: $dim}
  sweep:
    - {v: [3, N, 5], g: [1, N, 1], dim: 1}
    - {v: [3, K], g: [], dim: null}
  intermediates: low
  variants:
    torch: {op: weight_norm.py:builtin}
    plain: {op: weight_norm.py:plain}
  known:
    - dtype: fp16
      values: large
      where: K > 4099
      reason: the norm of a long slice overflows fp16, and the result is zero (see docs/findings.md)

weight_norm_interface:
  description: The fused kernel itself, with the fp32 norms that it keeps for the backward.
  op: torch._weight_norm_interface
  reference: harness.references.weight_norm:weight_norm_and_norms
  # The kernel ignores strides. With an expanded v it reads out of bounds, and with a strided or expanded g it leaves
  # norms unwritten or corrupts the heap (see docs/findings.md). A crash is not a failure that known can accept.
  inputs:
    v: {shape: $v, layouts: [contiguous, transposed, strided, shifted]}
    g: {shape: $g, layouts: [contiguous, shifted]}
  args: {dim: $dim}
  sweep:
    - {v: [N, K], g: [N, 1], dim: 0}
    - {v: [3, 5, N], g: [1, 1, N], dim: 2}
  outputs: {w: {}, norms: {dtype: fp32}}
  known:
    - layout: [transposed, strided]
      output: [w, norms]
      kind: [accuracy, nonfinite]
      reason: the forward reads v as if it were contiguous (see docs/findings.md)
    - layout: [transposed, strided]
      kind: exception
      reason: the backward refuses a v that is not contiguous, after the forward has misread it
  examples:
    - inputs: {v: [[3, 4]], g: [[2]]}
      args: {dim: 0}
      expect: {w: [[1.2, 1.6]], norms: [[5]]}

weight_norm_real_shapes:
  description: The shapes of the forward, backward and autograd tests of NVIDIA apex's fused kernel.
  min_depth: full
  op: torch._weight_norm_interface
  reference: harness.references.weight_norm:weight_norm_and_norms
  inputs: {v: $v, g: $g}
  args: {dim: $dim}
  sweep:
    - {v: [4096, 4096, 1], g: [4096, 1, 1], dim: 0}
    - {v: [3, 768, 1536], g: [1, 1, 1536], dim: 2}
    - {v: [321, 33, 185], g: [321, 1, 1], dim: 0}
  values: [normal, positive]
  layouts: contiguous
  outputs: {w: {}, norms: {dtype: fp32}}
