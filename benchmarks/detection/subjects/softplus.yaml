bench_softplus:
  reference: softplus.py:reference
  inputs: {x: [N]}
  variants:
    ok_torch:
      op: softplus.py:ok_torch
    ok_logsigmoid:
      op: softplus.py:ok_logsigmoid
    ok_base_2:
      op: softplus.py:ok_base_2
    ok_backward_from_output:
      op: softplus.py:ok_backward_from_output
    bad_no_threshold:
      op: softplus.py:bad_no_threshold
    bad_low_threshold_fp32:
      op: softplus.py:bad_low_threshold_fp32
    bad_exp_overflow_fp16:
      op: softplus.py:bad_exp_overflow_fp16
      intermediates: low
    bad_gradient_at_zero:
      op: softplus.py:bad_gradient_at_zero
    bad_short_ln2_fp32:
      op: softplus.py:bad_short_ln2_fp32
    bad_truncation_16bit:
      op: softplus.py:bad_truncation_16bit
