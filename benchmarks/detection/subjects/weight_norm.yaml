bench_weight_norm:
  reference: weight_norm.py:reference
  inputs: {v: [N, D], g: [N, 1]}
  variants:
    ok_torch: {op: weight_norm.py:ok_torch}
    ok_rsqrt: {op: weight_norm.py:ok_rsqrt}
    ok_scaled: {op: weight_norm.py:ok_scaled}
    ok_fused_backward: {op: weight_norm.py:ok_fused_backward}
    bad_hidden_eps: {op: weight_norm.py:bad_hidden_eps}
    bad_accumulator_16bit: {op: weight_norm.py:bad_accumulator_16bit}
    bad_product_overflow_fp16: {op: weight_norm.py:bad_product_overflow_fp16, intermediates: low}
    bad_tf32_fp32: {op: weight_norm.py:bad_tf32_fp32}
    bad_assumes_contiguous: {op: weight_norm.py:bad_assumes_contiguous}
    bad_detached_norm: {op: weight_norm.py:bad_detached_norm}
