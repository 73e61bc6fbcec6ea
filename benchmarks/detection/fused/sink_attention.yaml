fused_sink_attention:
  reference: sink_attention.py:reference
  intermediates: low
  dtypes: [fp16, bf16]
  values: [normal, positive]
  layouts: [contiguous]
  inputs:
    q: [4, 61, 16]
    k: [4, 61, 16]
    v: [4, 61, 16]
    sinks: [4]
  variants:
    ok_torch:
      op: sink_attention.py:ok_torch
    ok_fp32:
      op: sink_attention.py:ok_fp32
    ok_flash:
      op: sink_attention.py:ok_flash
    ok_split_keys:
      op: sink_attention.py:ok_split_keys
    bad_window_off_by_one:
      op: sink_attention.py:bad_window_off_by_one
    bad_output_gain:
      op: sink_attention.py:bad_output_gain
    bad_backward_lse_without_sink:
      op: sink_attention.py:bad_backward_lse_without_sink
    bad_backward_sink_last_tile:
      op: sink_attention.py:bad_backward_sink_last_tile
