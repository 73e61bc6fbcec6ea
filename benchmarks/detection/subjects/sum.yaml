bench_sum:
  reference: sum.py:reference
  inputs: {x: [B, D]}
  variants:
    ok_torch: {op: sum.py:ok_torch}
    ok_tree: {op: sum.py:ok_tree}
    ok_chunked: {op: sum.py:ok_chunked}
    ok_kahan: {op: sum.py:ok_kahan}
    bad_accumulator_16bit: {op: sum.py:bad_accumulator_16bit}
    bad_truncate_16bit: {op: sum.py:bad_truncate_16bit}
    bad_tf32_fp32: {op: sum.py:bad_tf32_fp32}
    bad_dropped_tail: {op: sum.py:bad_dropped_tail}
    bad_inner_stride: {op: sum.py:bad_inner_stride}
    bad_backward_tail: {op: sum.py:bad_backward_tail}
