bench_logsumexp:
  reference: logsumexp.py:reference
  inputs: {x: [B, D]}
  variants:
    ok_torch: {op: logsumexp.py:ok_torch, intermediates: low}
    ok_online: {op: logsumexp.py:ok_online}
    ok_split: {op: logsumexp.py:ok_split}
    ok_exp2: {op: logsumexp.py:ok_exp2}
    bad_no_max: {op: logsumexp.py:bad_no_max}
    bad_max_from_zero: {op: logsumexp.py:bad_max_from_zero}
    bad_accumulator_16bit: {op: logsumexp.py:bad_accumulator_16bit}
    bad_clamped_tail: {op: logsumexp.py:bad_clamped_tail}
    bad_backward_tied_max: {op: logsumexp.py:bad_backward_tied_max}
    bad_backward_short_log2e_fp32: {op: logsumexp.py:bad_backward_short_log2e_fp32}
