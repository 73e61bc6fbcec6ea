# One case for each kind of op that the format must express. Every `wrong` variant must fail, and no other.

grouped_conv2d:
  op: torch.nn.functional.conv2d
  inputs: {x: [2, 4, H, 5], w: [6, 2, 3, 3], b: [6]}
  args: {groups: 2, padding: 1}
  variants:
    torch:
    wrong: {op: kernels.py:conv2d_with_swapped_groups}
  known:
    - dtype: [fp16, bf16]
      variant: torch
      kind: accuracy
      output: [out, grad.x]
      reason: on some CPUs, torch rounds the partial sums of overlapping windows to 16 bits

layer_norm:
  op: torch.nn.functional.layer_norm
  reference: kernels.py:layer_norm
  inputs: {x: [B, D], w: [D], b: [D]}
  call: [x, [$D], w, b]
  args: {eps: 1e-2}
  variants:
    torch:
    upcast: {op: kernels.py:layer_norm_in_fp32}
    wrong: {op: kernels.py:layer_norm_with_eps_outside}
  known:
    - dtype: [fp16, bf16]
      variant: torch
      output: [grad.w, grad.b]
      where: B > 7
      reason: the CPU backward sums the rows in 16 bits

cross_entropy:
  op: torch.nn.functional.cross_entropy
  reference: kernels.py:cross_entropy
  inputs:
    logits: [B, C]
    target: {shape: [B], integers: [0, C]}
  args: {ignore_index: 1}
  intermediates: low
  variants:
    torch:
    wrong: {op: kernels.py:cross_entropy_counting_ignored_rows}

masked_attention:
  op: torch.nn.functional.scaled_dot_product_attention
  reference: kernels.py:attention
  inputs:
    q: [1, 2, T, 8]
    k: [1, 2, T, 8]
    v: [1, 2, T, 8]
    attn_mask: {shape: [T, T], keyword: true, holds: {mask: keep, min: 1}}
  intermediates: low
  variants:
    torch:
    wrong: {op: kernels.py:attention_with_a_transposed_mask}

embedding:
  op: torch.nn.functional.embedding
  inputs:
    index: {shape: [B], integers: [0, V]}
    weight: [V, 5]
  variants:
    torch:
    upcast: {op: kernels.py:embedding_in_fp32}
    wrong: {op: kernels.py:embedding_without_its_last_row}
  known:
    - {dtype: [fp16, bf16], variant: torch, output: grad.weight, reason: the CPU backward sums repeats in 16 bits}

topk:
  op: torch.topk
  inputs: {x: [B, D]}
  args: {k: $k}
  sweep: {k: [1, 10]}
  where: [k <= D]
  values: [normal, constant]
  outputs:
    values: {tolerance: exact}
    indices: {indexes: x}
  variants:
    torch:
    other_ties: {op: kernels.py:topk_from_the_right}
    wrong: {op: kernels.py:topk_with_reversed_indices}

in_place:
  op: torch.Tensor.addcmul_
  inputs: {x: [B, D], a: [B, D], b: [D]}
  args: {value: 0.5}
  mutates: x
  intermediates: low
  variants:
    torch:
    wrong: {op: kernels.py:addcmul_out_of_place}

linear_module:
  module: torch.nn.Linear
  reference: kernels.py:linear
  init: {in_features: $D, out_features: 5}
  inputs: {x: [B, D]}
  intermediates: low
  variants:
    torch:
    wrong: {module: kernels.py:LinearWithAFrozenBias}
