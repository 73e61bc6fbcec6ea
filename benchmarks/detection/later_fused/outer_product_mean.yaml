fused_outer_product_mean:
  reference: outer_product_mean.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    msa: [199, 5, 20]
    gain: [20]
    w_left: [20, 6]
    w_right: [20, 6]
    w_out: [36, 22]
    b_out: [22]
  variants:
    ok_torch:
      op: outer_product_mean.py:ok_torch
    ok_chunked:
      op: outer_product_mean.py:ok_chunked
    ok_folded:
      op: outer_product_mean.py:ok_folded
    ok_manual:
      op: outer_product_mean.py:ok_manual
    bad_narrow_accumulator:
      op: outer_product_mean.py:bad_narrow_accumulator
    bad_pair_count:
      op: outer_product_mean.py:bad_pair_count
    bad_unmasked_gradient:
      op: outer_product_mean.py:bad_unmasked_gradient
    bad_last_sequence_gain_gradient:
      op: outer_product_mean.py:bad_last_sequence_gain_gradient
