bench_cumsum:
  reference: cumsum.py:reference
  inputs: {x: [B, D]}
  variants:
    ok_torch: {op: cumsum.py:ok_torch}
    ok_doubling: {op: cumsum.py:ok_doubling}
    ok_chained: {op: cumsum.py:ok_chained}
    ok_matmul: {op: cumsum.py:ok_matmul}
    bad_carry_16bit: {op: cumsum.py:bad_carry_16bit}
    bad_tf32_fp32: {op: cumsum.py:bad_tf32_fp32}
    bad_truncate_16bit: {op: cumsum.py:bad_truncate_16bit}
    bad_lookback: {op: cumsum.py:bad_lookback}
    bad_backward_exclusive: {op: cumsum.py:bad_backward_exclusive}
    bad_backward_carry_16bit: {op: cumsum.py:bad_backward_carry_16bit}
