bench_gelu:
  reference: gelu.py:reference
  inputs: {x: [N]}
  variants:
    ok_torch:
      op: gelu.py:ok_torch
    ok_erf:
      op: gelu.py:ok_erf
    ok_reflected:
      op: gelu.py:ok_reflected
    ok_exp2_backward:
      op: gelu.py:ok_exp2_backward
    bad_tanh_form:
      op: gelu.py:bad_tanh_form
    bad_short_constant_fp32:
      op: gelu.py:bad_short_constant_fp32
    bad_rounded_erf_16bit:
      op: gelu.py:bad_rounded_erf_16bit
    bad_truncation_16bit:
      op: gelu.py:bad_truncation_16bit
    bad_tanh_backward:
      op: gelu.py:bad_tanh_backward
    bad_backward_tail:
      op: gelu.py:bad_backward_tail
