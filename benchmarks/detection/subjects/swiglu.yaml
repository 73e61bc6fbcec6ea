bench_swiglu:
  reference: swiglu.py:reference
  inputs: {a: [B, D], b: [B, D]}
  variants:
    ok_torch:
      op: swiglu.py:ok_torch
      intermediates: low
    ok_fused:
      op: swiglu.py:ok_fused
    ok_exp2:
      op: swiglu.py:ok_exp2
    ok_product_first:
      op: swiglu.py:ok_product_first
    bad_exp_overflow:
      op: swiglu.py:bad_exp_overflow
    bad_short_log2e_fp32:
      op: swiglu.py:bad_short_log2e_fp32
    bad_clamped_gate:
      op: swiglu.py:bad_clamped_gate
    bad_b_strides:
      op: swiglu.py:bad_b_strides
    bad_upstream_strides:
      op: swiglu.py:bad_upstream_strides
    bad_gradient_truncation_16bit:
      op: swiglu.py:bad_gradient_truncation_16bit
