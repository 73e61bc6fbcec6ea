fused_clamped_swiglu_moe:
  reference: clamped_swiglu_moe.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    x: [523, 36]
    router: [523, 5]
    w_in: [5, 36, 56]
    b_in: [5, 56]
    w_out: [5, 28, 36]
    b_out: [5, 36]
  variants:
    ok_torch:
      op: clamped_swiglu_moe.py:ok_torch
    ok_grouped:
      op: clamped_swiglu_moe.py:ok_grouped
    ok_gathered:
      op: clamped_swiglu_moe.py:ok_gathered
    ok_recomputed:
      op: clamped_swiglu_moe.py:ok_recomputed
    bad_stale_bias:
      op: clamped_swiglu_moe.py:bad_stale_bias
    bad_gate_slope:
      op: clamped_swiglu_moe.py:bad_gate_slope
    bad_narrow_bias_sum:
      op: clamped_swiglu_moe.py:bad_narrow_bias_sum
    bad_router_gain:
      op: clamped_swiglu_moe.py:bad_router_gain
