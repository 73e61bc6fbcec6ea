fused_gated_recurrence:
  reference: gated_recurrence.py:reference
  intermediates: low
  dtypes: [fp16, bf16]
  values: [normal, positive]
  layouts: [contiguous]
  inputs:
    x: [67, 2, 32]
    forget: {shape: [67, 2, 32], range: [0.5, 0.99]}
    z: [67, 2, 32]
  variants:
    ok_torch:
      op: gated_recurrence.py:ok_torch
    ok_fp32:
      op: gated_recurrence.py:ok_fp32
    ok_chunked:
      op: gated_recurrence.py:ok_chunked
    ok_parallel_scan:
      op: gated_recurrence.py:ok_parallel_scan
    bad_state_not_carried:
      op: gated_recurrence.py:bad_state_not_carried
    bad_last_token:
      op: gated_recurrence.py:bad_last_token
    bad_backward_current_state:
      op: gated_recurrence.py:bad_backward_current_state
    bad_backward_dx_gain:
      op: gated_recurrence.py:bad_backward_dx_gain
