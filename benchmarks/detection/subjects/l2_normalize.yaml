bench_l2_normalize:
  reference: l2_normalize.py:reference
  inputs: {x: [B, D]}
  args: {eps: 1e-6}
  variants:
    ok_torch:
      op: l2_normalize.py:ok_torch
    ok_rsqrt:
      op: l2_normalize.py:ok_rsqrt
    ok_tiled:
      op: l2_normalize.py:ok_tiled
    ok_max_scaled:
      op: l2_normalize.py:ok_max_scaled
    bad_eps_under_root:
      op: l2_normalize.py:bad_eps_under_root
    bad_squares_fp16:
      op: l2_normalize.py:bad_squares_fp16
      intermediates: low
    bad_accumulator_16bit:
      op: l2_normalize.py:bad_accumulator_16bit
    bad_dropped_tail:
      op: l2_normalize.py:bad_dropped_tail
    bad_zero_row_gradient:
      op: l2_normalize.py:bad_zero_row_gradient
    bad_detached_norm:
      op: l2_normalize.py:bad_detached_norm
