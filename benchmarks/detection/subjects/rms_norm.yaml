bench_rms_norm:
  reference: rms_norm.py:reference
  inputs: {x: [B, D], w: [D]}
  args: {eps: 1e-6}
  variants:
    ok_torch: {op: rms_norm.py:ok_torch}
    ok_tree: {op: rms_norm.py:ok_tree}
    ok_cast_before_weight: {op: rms_norm.py:ok_cast_before_weight, intermediates: low}
    ok_fused_backward: {op: rms_norm.py:ok_fused_backward}
    bad_eps_in_sum: {op: rms_norm.py:bad_eps_in_sum}
    bad_square_overflow_fp16: {op: rms_norm.py:bad_square_overflow_fp16, intermediates: low}
    bad_truncate_16bit: {op: rms_norm.py:bad_truncate_16bit}
    bad_fast_rsqrt_fp32: {op: rms_norm.py:bad_fast_rsqrt_fp32}
    bad_weight_stride: {op: rms_norm.py:bad_weight_stride}
    bad_backward_dropped_rows: {op: rms_norm.py:bad_backward_dropped_rows}
