bench_softmax:
  reference: softmax.py:reference
  inputs: {x: [B, D]}
  variants:
    ok_torch: {op: softmax.py:ok_torch}
    ok_online: {op: softmax.py:ok_online}
    ok_exp2: {op: softmax.py:ok_exp2}
    ok_staged: {op: softmax.py:ok_staged, intermediates: low}
    bad_no_max: {op: softmax.py:bad_no_max}
    bad_short_log2e_fp32: {op: softmax.py:bad_short_log2e_fp32}
    bad_zero_padding: {op: softmax.py:bad_zero_padding}
    bad_accumulator_16bit: {op: softmax.py:bad_accumulator_16bit}
    bad_no_rescale: {op: softmax.py:bad_no_rescale}
    bad_backward_tail: {op: softmax.py:bad_backward_tail}
