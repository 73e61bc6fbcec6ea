bench_attention:
  reference: attention.py:reference
  inputs: {q: [3, 8], k: [S, 8], v: [S, 8]}
  variants:
    ok_torch:
      op: attention.py:ok_torch
    ok_online:
      op: attention.py:ok_online
    ok_flash_backward:
      op: attention.py:ok_flash_backward
    ok_low_probabilities:
      op: attention.py:ok_low_probabilities
      intermediates: low
    bad_rounded_scores_16bit:
      op: attention.py:bad_rounded_scores_16bit
    bad_accumulator_16bit:
      op: attention.py:bad_accumulator_16bit
    bad_unmasked_padding:
      op: attention.py:bad_unmasked_padding
    bad_tf32_fp32:
      op: attention.py:bad_tf32_fp32
    bad_first_tile_max:
      op: attention.py:bad_first_tile_max
    bad_backward_row_term:
      op: attention.py:bad_backward_row_term
