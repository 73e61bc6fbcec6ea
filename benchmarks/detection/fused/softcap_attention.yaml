fused_softcap_attention:
  reference: softcap_attention.py:reference
  intermediates: low
  dtypes: [fp16, bf16]
  values: [normal, positive]
  layouts: [contiguous]
  inputs:
    q: [2, 53, 32]
    k: [2, 53, 32]
    v: [2, 53, 32]
  variants:
    ok_torch:
      op: softcap_attention.py:ok_torch
    ok_fp32:
      op: softcap_attention.py:ok_fp32
    ok_flash:
      op: softcap_attention.py:ok_flash
    ok_fixed_shift:
      op: softcap_attention.py:ok_fixed_shift
    bad_missed_rescale:
      op: softcap_attention.py:bad_missed_rescale
    bad_mask_off_by_one:
      op: softcap_attention.py:bad_mask_off_by_one
    bad_backward_no_cap_slope:
      op: softcap_attention.py:bad_backward_no_cap_slope
    bad_backward_dq_gain:
      op: softcap_attention.py:bad_backward_dq_gain
