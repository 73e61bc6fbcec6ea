fused_relu_postnorm:
  reference: relu_postnorm.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    x: [37, 40]
    w1: [40, 70]
    b1: [70]
    w2: [70, 40]
    b2: [40]
    gamma: [40]
    beta: [40]
  variants:
    ok_torch:
      op: relu_postnorm.py:ok_torch
    ok_epilogues:
      op: relu_postnorm.py:ok_epilogues
    ok_one_kernel:
      op: relu_postnorm.py:ok_one_kernel
    ok_separate_products:
      op: relu_postnorm.py:ok_separate_products
    bad_last_hidden_block:
      op: relu_postnorm.py:bad_last_hidden_block
    bad_padding_in_variance_fp16:
      op: relu_postnorm.py:bad_padding_in_variance_fp16
    bad_backward_mask_without_bias:
      op: relu_postnorm.py:bad_backward_mask_without_bias
    bad_backward_gamma_gain:
      op: relu_postnorm.py:bad_backward_gamma_gain
