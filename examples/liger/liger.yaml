# Liger's kernels, as installed: harness run examples/liger. See docs/libraries.md.
# There are few rows and layouts, since the interpreter is slow. `scratch` names what a kernel overwrites by design.

liger_rms_norm:
  <<: &liger {requires: liger_kernel, layouts: [contiguous, transposed]}
  op: liger_kernel.transformers.functional:liger_rms_norm
  reference: references.py:rms_norm
  inputs: {x: [3, D], weight: [D]}
  args: {eps: 1e-6}
  scratch: upstream

liger_gemma_rms_norm:
  <<: *liger
  op: liger_kernel.transformers.functional:liger_rms_norm
  reference: references.py:gemma_rms_norm
  inputs: {x: [3, D], weight: [D]}
  args: {eps: 1e-6, offset: 1.0, casting_mode: gemma}
  scratch: upstream

liger_add_rms_norm:
  <<: *liger
  op: liger_kernel.transformers.functional:liger_fused_add_rms_norm
  reference: references.py:add_rms_norm
  inputs: {x: [3, D], residual: [3, D], weight: [D]}
  args: {eps: 1e-6}
  outputs: [normalised, total]
  scratch: upstream

liger_layer_norm:
  <<: *liger
  op: liger_kernel.transformers.functional:liger_layer_norm
  reference: references.py:layer_norm
  inputs: {x: [3, D], weight: [D], bias: [D]}
  args: {eps: 1e-5}

liger_group_norm:
  <<: *liger
  op: liger_kernel.transformers.functional:liger_group_norm
  reference: references.py:group_norm
  inputs: {x: [2, 4, L], weight: [4], bias: [4]}
  args: {num_channels: 4, num_groups: 2, eps: 1e-5}
  known:
    - dtype: fp16
      output: [grad.weight, grad.bias]
      kind: accuracy
      max_ratio: 8   # bf16 has three bits fewer
      reason: it rounds these gradients to bf16 on their way to fp16 (see docs/findings.md)
    - dtype: fp32
      values: offset
      output: [out, grad.x, grad.weight]
      kind: [nonfinite, accuracy]
      reason: its variance is the mean square less the squared mean, which cancels (see docs/findings.md)

liger_poly_norm:
  <<: *liger
  op: liger_kernel.transformers.functional:liger_poly_norm
  reference: references.py:poly_norm
  inputs: {x: [3, D], weight: [3], bias: []}
  args: {eps: 1e-6}
  scratch: upstream

liger_dynamic_tanh:
  <<: *liger
  op: liger_kernel.transformers.functional:liger_dyt
  reference: references.py:dynamic_tanh
  inputs: {x: [3, D], alpha: [1], gamma: [D], beta: [D]}

liger_swiglu:
  <<: *liger
  op: liger_kernel.transformers.functional:liger_swiglu
  reference: references.py:swiglu
  inputs: {gate: [3, D], up: [3, D]}
  scratch: [gate, up]

liger_geglu:
  <<: *liger
  op: liger_kernel.transformers.functional:liger_geglu
  reference: references.py:geglu
  inputs: {gate: [3, D], up: [3, D]}
  scratch: [gate, up]

liger_relu_squared:
  <<: *liger
  op: liger_kernel.transformers.functional:liger_relu_squared
  reference: references.py:relu_squared
  inputs: {x: [3, D]}

liger_softmax:
  <<: *liger
  op: liger_kernel.transformers.functional:liger_softmax
  reference: references.py:softmax
  inputs: {x: [3, D]}

liger_sparsemax:
  <<: *liger
  op: liger_kernel.transformers.functional:liger_sparsemax
  reference: references.py:sparsemax
  inputs: {x: [3, D]}

liger_rope:
  <<: *liger
  op: liger_kernel.transformers.functional:liger_rope
  reference: references.py:rope
  inputs:
    q: [1, 3, 2, 2 * D]
    k: [1, 1, 2, 2 * D]
    cos: {shape: [1, 2, 2 * D], range: [-1, 1], grad: false}
    sin: {shape: [1, 2, 2 * D], range: [-1, 1], grad: false}
  scratch: [q, k, upstream]

liger_cross_entropy:
  requires: liger_kernel
  op: liger_kernel.transformers.functional:liger_cross_entropy
  reference: torch.nn.functional.cross_entropy
  inputs:
    logits: [3, V]
    target: {shape: [3], holds: {targets: V}}
  scratch: logits
  known:
    - layout: [transposed, strided]
      output: grad.logits
      kind: accuracy
      reason: it returns logits whose last stride is not 1 as their own gradient (see docs/findings.md)

liger_linear_cross_entropy:
  <<: *liger
  op: liger_kernel.transformers.functional:liger_fused_linear_cross_entropy
  reference: references.py:linear_cross_entropy
  inputs:
    x: [3, 16]
    weight: [V, 16]
    target: {shape: [3], holds: {targets: V}}
  known:
    - kind: state
      output: grad.x
      reason: a second backward multiplies by the upstream gradient twice (see docs/findings.md)

liger_kl_divergence:
  <<: *liger
  op: liger_kernel.transformers.functional:liger_kl_div
  reference: torch.nn.functional.kl_div
  inputs:
    log_probs: {shape: [3, V], range: [-10, 0]}
    target: {shape: [3, V], holds: probabilities, grad: false}
  args: {reduction: batchmean}
  outputs: {out: {dtype: fp32}}

liger_total_variation:
  <<: *liger
  op: liger_kernel.transformers.functional:liger_tvd
  reference: references.py:total_variation
  inputs:
    p: {shape: [3, V], holds: probabilities}
    q: {shape: [3, V], holds: probabilities, grad: false}
  args: {reduction: batchmean}
  known:
    - dtype: [fp16, bf16]
      output: out
      kind: accuracy
      reason: it sums each row in 16 bits, though it returns fp32 (see docs/findings.md)

liger_jensen_shannon:
  <<: *liger
  op: liger_kernel.transformers.functional:liger_jsd
  reference: references.py:jensen_shannon
  inputs:
    log_q: {shape: [3, V], range: [-10, 0]}
    log_p: {shape: [3, V], range: [-10, 0], grad: false}
