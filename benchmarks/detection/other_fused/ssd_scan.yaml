fused_ssd_scan:
  reference: ssd_scan.py:reference
  intermediates: low
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    x: [3, 53, 20]
    dt: [3, 53]
    rate: {shape: [3], range: [0.02, 0.15]}
    b: [53, 12]
    c: [53, 12]
    skip: [3]
  variants:
    ok_torch:
      op: ssd_scan.py:ok_torch
    ok_chunk_scan:
      op: ssd_scan.py:ok_chunk_scan
    ok_dual_tiles:
      op: ssd_scan.py:ok_dual_tiles
    ok_recurrent:
      op: ssd_scan.py:ok_recurrent
    bad_carry_skips_first_decay:
      op: ssd_scan.py:bad_carry_skips_first_decay
    bad_softplus_overflow_bf16:
      op: ssd_scan.py:bad_softplus_overflow_bf16
    bad_backward_dt_decay_term:
      op: ssd_scan.py:bad_backward_dt_decay_term
    bad_backward_rate_gain:
      op: ssd_scan.py:bad_backward_rate_gain
