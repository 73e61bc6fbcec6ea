fused_causal_conv:
  reference: causal_conv.py:reference
  intermediates: low
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    x: [3, 19, 75]
    w: [19, 4]
    bias: [19]
  variants:
    ok_torch:
      op: causal_conv.py:ok_torch
    ok_recomputed:
      op: causal_conv.py:ok_recomputed
    ok_chunked:
      op: causal_conv.py:ok_chunked
    ok_fft:
      op: causal_conv.py:ok_fft
    bad_short_halo:
      op: causal_conv.py:bad_short_halo
    bad_backward_halo:
      op: causal_conv.py:bad_backward_halo
    bad_backward_without_bias:
      op: causal_conv.py:bad_backward_without_bias
    bad_backward_narrow_atomics:
      op: causal_conv.py:bad_backward_narrow_atomics
