bench_cross_entropy:
  reference: cross_entropy.py:reference
  inputs: {x: [B, C], target: {shape: [B], integers: [0, C]}}
  variants:
    ok_torch:
      op: cross_entropy.py:ok_torch
    ok_online:
      op: cross_entropy.py:ok_online
    ok_base_2:
      op: cross_entropy.py:ok_base_2
    ok_row_chunks:
      op: cross_entropy.py:ok_row_chunks
    bad_no_max:
      op: cross_entropy.py:bad_no_max
    bad_zero_padding:
      op: cross_entropy.py:bad_zero_padding
    bad_accumulator_16bit:
      op: cross_entropy.py:bad_accumulator_16bit
    bad_mean_of_means:
      op: cross_entropy.py:bad_mean_of_means
    bad_log_eps:
      op: cross_entropy.py:bad_log_eps
    bad_filtered_gradient:
      op: cross_entropy.py:bad_filtered_gradient
