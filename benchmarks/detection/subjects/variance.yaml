bench_variance:
  reference: variance.py:reference
  inputs: {x: [B, D]}
  sweep: {D: {min: 2}}
  variants:
    ok_torch: {op: variance.py:ok_torch}
    ok_two_pass: {op: variance.py:ok_two_pass}
    ok_welford: {op: variance.py:ok_welford}
    ok_recentred: {op: variance.py:ok_recentred}
    bad_one_pass: {op: variance.py:bad_one_pass}
    bad_biased_long_rows: {op: variance.py:bad_biased_long_rows}
    bad_square_overflow_fp16: {op: variance.py:bad_square_overflow_fp16, intermediates: low}
    bad_rounded_mean_16bit: {op: variance.py:bad_rounded_mean_16bit}
    bad_merge_term: {op: variance.py:bad_merge_term}
    bad_backward_count: {op: variance.py:bad_backward_count}
