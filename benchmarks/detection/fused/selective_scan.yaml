fused_selective_scan:
  reference: selective_scan.py:reference
  intermediates: low
  dtypes: [fp16, bf16]
  values: [normal, positive]
  layouts: [contiguous]
  inputs:
    u: [43, 16]
    delta: {shape: [43, 16], range: [0.01, 0.3]}
    a: {shape: [16, 8], range: [-2, -0.2]}
    b: [43, 8]
    c: [43, 8]
    skip: [16]
  variants:
    ok_torch:
      op: selective_scan.py:ok_torch
    ok_fp32:
      op: selective_scan.py:ok_fp32
    ok_recomputing:
      op: selective_scan.py:ok_recomputing
    ok_segment_sums:
      op: selective_scan.py:ok_segment_sums
    bad_exp2_without_log2e:
      op: selective_scan.py:bad_exp2_without_log2e
    bad_backward_state_not_carried:
      op: selective_scan.py:bad_backward_state_not_carried
    bad_backward_delta_term:
      op: selective_scan.py:bad_backward_delta_term
    bad_backward_da_gain:
      op: selective_scan.py:bad_backward_da_gain
