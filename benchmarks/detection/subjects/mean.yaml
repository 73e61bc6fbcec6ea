bench_mean:
  reference: mean.py:reference
  inputs: {x: [N, D]}
  variants:
    ok_torch: {op: mean.py:ok_torch}
    ok_reciprocal: {op: mean.py:ok_reciprocal}
    ok_split: {op: mean.py:ok_split}
    ok_running: {op: mean.py:ok_running}
    bad_atomic_16bit: {op: mean.py:bad_atomic_16bit}
    bad_mean_of_means: {op: mean.py:bad_mean_of_means}
    bad_sum_overflow_fp16: {op: mean.py:bad_sum_overflow_fp16, intermediates: low}
    bad_padded_count: {op: mean.py:bad_padded_count}
    bad_storage_offset: {op: mean.py:bad_storage_offset}
    bad_backward_truncate_16bit: {op: mean.py:bad_backward_truncate_16bit}
