bench_rotary:
  reference: rotary.py:reference
  inputs: {x: [S, 8]}
  args: {base: 10000}
  variants:
    ok_fp32_phases:
      op: rotary.py:ok_fp32_phases
    ok_complex:
      op: rotary.py:ok_complex
    ok_table_inverse_backward:
      op: rotary.py:ok_table_inverse_backward
    ok_low_tables:
      op: rotary.py:ok_low_tables
      intermediates: low
    bad_positions_16bit:
      op: rotary.py:bad_positions_16bit
    bad_frequencies_16bit:
      op: rotary.py:bad_frequencies_16bit
    bad_short_two_pi:
      op: rotary.py:bad_short_two_pi
    bad_table_end:
      op: rotary.py:bad_table_end
    bad_strides:
      op: rotary.py:bad_strides
    bad_backward_sign:
      op: rotary.py:bad_backward_sign
