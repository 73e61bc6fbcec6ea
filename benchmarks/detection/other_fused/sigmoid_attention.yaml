fused_sigmoid_attention:
  reference: sigmoid_attention.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    q: [2, 21, 24]
    k: [2, 715, 24]
    v: [2, 715, 24]
  variants:
    ok_torch:
      op: sigmoid_attention.py:ok_torch
    ok_streamed:
      op: sigmoid_attention.py:ok_streamed
    ok_split_exp2:
      op: sigmoid_attention.py:ok_split_exp2
    ok_transposed:
      op: sigmoid_attention.py:ok_transposed
    bad_16_bit_accumulator:
      op: sigmoid_attention.py:bad_16_bit_accumulator
    bad_sigmoid_overflow:
      op: sigmoid_attention.py:bad_sigmoid_overflow
    bad_bias_counts_padding:
      op: sigmoid_attention.py:bad_bias_counts_padding
    bad_backward_query_tail:
      op: sigmoid_attention.py:bad_backward_query_tail
