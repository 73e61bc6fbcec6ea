fused_gated_norm_projection:
  reference: gated_norm_projection.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    x: [19, 1080]
    z: [19, 1080]
    weight: [1080]
    w: [21, 1080]
  variants:
    ok_torch:
      op: gated_norm_projection.py:ok_torch
    ok_norm_then_gemm:
      op: gated_norm_projection.py:ok_norm_then_gemm
    ok_group_shards:
      op: gated_norm_projection.py:ok_group_shards
    ok_streamed:
      op: gated_norm_projection.py:ok_streamed
    bad_low_accumulator:
      op: gated_norm_projection.py:bad_low_accumulator
    bad_last_tile_rescale:
      op: gated_norm_projection.py:bad_last_tile_rescale
    bad_centred_variance:
      op: gated_norm_projection.py:bad_centred_variance
    bad_backward_row_tail:
      op: gated_norm_projection.py:bad_backward_row_tail
