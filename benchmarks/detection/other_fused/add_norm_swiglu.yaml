fused_add_norm_swiglu:
  reference: add_norm_swiglu.py:reference
  intermediates: low
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    x: [21, 56]
    residual: [21, 56]
    weight: [56]
    w_gate: [44, 56]
    w_up: [44, 56]
  variants:
    ok_torch:
      op: add_norm_swiglu.py:ok_torch
    ok_row_tiles:
      op: add_norm_swiglu.py:ok_row_tiles
    ok_interleaved:
      op: add_norm_swiglu.py:ok_interleaved
    ok_split_width:
      op: add_norm_swiglu.py:ok_split_width
    bad_epsilon_outside_root:
      op: add_norm_swiglu.py:bad_epsilon_outside_root
    bad_squares_overflow_fp16:
      op: add_norm_swiglu.py:bad_squares_overflow_fp16
    bad_output_gain:
      op: add_norm_swiglu.py:bad_output_gain
    bad_backward_residual_stream:
      op: add_norm_swiglu.py:bad_backward_residual_stream
