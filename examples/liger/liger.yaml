liger_rms_norm:
  op: liger_kernel.transformers.functional:liger_rms_norm
  reference: references.py:rms_norm
  requires: liger_kernel
  inputs: {x: [7, D], weight: [D]}
  args: {eps: 1e-6}
  scratch: upstream

liger_gemma_rms_norm:
  op: liger_kernel.transformers.functional:liger_rms_norm
  reference: references.py:gemma_rms_norm
  requires: liger_kernel
  inputs: {x: [7, D], weight: [D]}
  args: {eps: 1e-6, offset: 1.0, casting_mode: gemma}
  scratch: upstream

liger_add_rms_norm:
  op: liger_kernel.transformers.functional:liger_fused_add_rms_norm
  reference: references.py:add_rms_norm
  requires: liger_kernel
  inputs: {x: [7, D], residual: [7, D], weight: [D]}
  args: {eps: 1e-6}
  outputs: [normalised, total]
  scratch: upstream

liger_layer_norm:
  op: liger_kernel.transformers.functional:liger_layer_norm
  reference: references.py:layer_norm
  requires: liger_kernel
  inputs: {x: [7, D], weight: [D], bias: [D]}
  args: {eps: 1e-5}

liger_group_norm:
  op: liger_kernel.transformers.functional:liger_group_norm
  reference: references.py:group_norm
  requires: liger_kernel
  inputs: {x: [3, 4, L], weight: [4], bias: [4]}
  args: {num_channels: 4, num_groups: 2, eps: 1e-5}

liger_poly_norm:
  op: liger_kernel.transformers.functional:liger_poly_norm
  reference: references.py:poly_norm
  requires: liger_kernel
  inputs: {x: [7, D], weight: [3], bias: []}
  args: {eps: 1e-6}
  scratch: upstream

liger_dynamic_tanh:
  op: liger_kernel.transformers.functional:liger_dyt
  reference: references.py:dynamic_tanh
  requires: liger_kernel
  inputs: {x: [7, D], alpha: [1], gamma: [D], beta: [D]}

liger_swiglu:
  op: liger_kernel.transformers.functional:liger_swiglu
  reference: references.py:swiglu
  requires: liger_kernel
  inputs: {gate: [7, D], up: [7, D]}
  scratch: [gate, up]

liger_geglu:
  op: liger_kernel.transformers.functional:liger_geglu
  reference: references.py:geglu
  requires: liger_kernel
  inputs: {gate: [7, D], up: [7, D]}
  scratch: [gate, up]

liger_relu_squared:
  op: liger_kernel.transformers.functional:liger_relu_squared
  reference: references.py:relu_squared
  requires: liger_kernel
  inputs: {x: [7, D]}

liger_softmax:
  op: liger_kernel.transformers.functional:liger_softmax
  reference: references.py:softmax
  requires: liger_kernel
  inputs: {x: [7, D]}

liger_sparsemax:
  op: liger_kernel.transformers.functional:liger_sparsemax
  reference: references.py:sparsemax
  requires: liger_kernel
  inputs: {x: [7, D]}

liger_rope:
  op: liger_kernel.transformers.functional:liger_rope
  reference: references.py:rope
  requires: liger_kernel
  inputs:
    q: [1, 3, 5, 2 * D]
    k: [1, 1, 5, 2 * D]
    cos: {shape: [1, 5, 2 * D], range: [-1, 1], grad: false}
    sin: {shape: [1, 5, 2 * D], range: [-1, 1], grad: false}
  scratch: [q, k, upstream]

liger_cross_entropy:
  op: liger_kernel.transformers.functional:liger_cross_entropy
  reference: torch.nn.functional.cross_entropy
  requires: liger_kernel
  inputs:
    logits: [7, V]
    target: {shape: [7], holds: {targets: V}}
  scratch: logits

liger_linear_cross_entropy:
  op: liger_kernel.transformers.functional:liger_fused_linear_cross_entropy
  reference: references.py:linear_cross_entropy
  requires: liger_kernel
  inputs:
    x: [7, 16]
    weight: [V, 16]
    target: {shape: [7], holds: {targets: V}}

liger_kl_divergence:
  op: liger_kernel.transformers.functional:liger_kl_div
  reference: references.py:kl_divergence
  requires: liger_kernel
  inputs:
    log_probs: {shape: [7, V], range: [-10, 0]}
    target: {shape: [7, V], holds: probabilities, grad: false}
  args: {reduction: batchmean}

liger_total_variation:
  op: liger_kernel.transformers.functional:liger_tvd
  reference: references.py:total_variation
  requires: liger_kernel
  inputs:
    p: {shape: [7, V], holds: probabilities}
    q: {shape: [7, V], holds: probabilities, grad: false}
  args: {reduction: batchmean}

liger_jensen_shannon:
  op: liger_kernel.transformers.functional:liger_jsd
  reference: references.py:jensen_shannon
  requires: liger_kernel
  inputs:
    log_q: {shape: [7, V], range: [-10, 0]}
    log_p: {shape: [7, V], range: [-10, 0], grad: false}
