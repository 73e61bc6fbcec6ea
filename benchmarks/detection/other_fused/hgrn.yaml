fused_hgrn:
  reference: hgrn.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    x: [2, 141, 12]
    forget: [2, 141, 12]
    gate: [2, 141, 12]
    bound: {shape: [12], range: [0.9, 0.99]}
  variants:
    ok_torch:
      op: hgrn.py:ok_torch
    ok_recurrent:
      op: hgrn.py:ok_recurrent
    ok_doubling_scan:
      op: hgrn.py:ok_doubling_scan
    ok_log_chunks:
      op: hgrn.py:ok_log_chunks
    bad_16_bit_state:
      op: hgrn.py:bad_16_bit_state
    bad_scan_lacks_levels:
      op: hgrn.py:bad_scan_lacks_levels
    bad_output_gain:
      op: hgrn.py:bad_output_gain
    bad_backward_carry_dropped:
      op: hgrn.py:bad_backward_carry_dropped
