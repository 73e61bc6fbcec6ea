fused_sigmoid_moe:
  reference: sigmoid_moe.py:reference
  intermediates: low
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    x: [53, 24]
    router: [6, 24]
    w_in: [6, 40, 24]
    w_out: [6, 24, 20]
    shared_in: [40, 24]
    shared_out: [24, 20]
  variants:
    ok_torch:
      op: sigmoid_moe.py:ok_torch
    ok_grouped:
      op: sigmoid_moe.py:ok_grouped
    ok_masked:
      op: sigmoid_moe.py:ok_masked
    ok_gathered:
      op: sigmoid_moe.py:ok_gathered
    bad_group_tail:
      op: sigmoid_moe.py:bad_group_tail
    bad_sigmoid_overflow:
      op: sigmoid_moe.py:bad_sigmoid_overflow
    bad_backward_normaliser_term:
      op: sigmoid_moe.py:bad_backward_normaliser_term
    bad_backward_shared_gain:
      op: sigmoid_moe.py:bad_backward_shared_gain
