fused_geglu:
  reference: geglu.py:reference
  intermediates: low
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    x: [35, 40]
    w_in: [88, 40]
    bias: [88]
    w_out: [40, 44]
  variants:
    ok_torch:
      op: geglu.py:ok_torch
    ok_recomputed:
      op: geglu.py:ok_recomputed
    ok_hidden_blocks:
      op: geglu.py:ok_hidden_blocks
    ok_bias_in_activation:
      op: geglu.py:ok_bias_in_activation
    bad_quick_gelu:
      op: geglu.py:bad_quick_gelu
    bad_last_biases:
      op: geglu.py:bad_last_biases
    bad_backward_cubic_term:
      op: geglu.py:bad_backward_cubic_term
    bad_backward_bias_tail:
      op: geglu.py:bad_backward_bias_tail
