fused_trapezoid_scan:
  reference: trapezoid_scan.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    x: [2, 67, 12]
    step: {shape: [2, 67, 12], range: [0.005, 0.05]}
    rate: {shape: [12, 6], range: [-0.6, -0.05]}
    b: [2, 67, 6]
    c: [2, 67, 6]
    gate: [2, 67, 12]
  variants:
    ok_torch:
      op: trapezoid_scan.py:ok_torch
    ok_parallel_scan:
      op: trapezoid_scan.py:ok_parallel_scan
    ok_chunked:
      op: trapezoid_scan.py:ok_chunked
    ok_merged_weights:
      op: trapezoid_scan.py:ok_merged_weights
    bad_lost_halo:
      op: trapezoid_scan.py:bad_lost_halo
    bad_truncated_decay:
      op: trapezoid_scan.py:bad_truncated_decay
    bad_decay_grad:
      op: trapezoid_scan.py:bad_decay_grad
    bad_output_gain:
      op: trapezoid_scan.py:bad_output_gain
