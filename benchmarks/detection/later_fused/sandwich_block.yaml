fused_sandwich_block:
  reference: sandwich_block.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    x: [453, 44]
    pre_gain: [44]
    w_gate: [44, 76]
    w_up: [44, 76]
    w_down: [76, 44]
    post_gain: [44]
  variants:
    ok_torch:
      op: sandwich_block.py:ok_torch
    ok_staged:
      op: sandwich_block.py:ok_staged
    ok_hidden_tiles:
      op: sandwich_block.py:ok_hidden_tiles
    ok_manual:
      op: sandwich_block.py:ok_manual
    bad_short_statistic:
      op: sandwich_block.py:bad_short_statistic
    bad_sigmoid_slope:
      op: sandwich_block.py:bad_sigmoid_slope
    bad_narrow_weight_sum:
      op: sandwich_block.py:bad_narrow_weight_sum
    bad_up_gain:
      op: sandwich_block.py:bad_up_gain
