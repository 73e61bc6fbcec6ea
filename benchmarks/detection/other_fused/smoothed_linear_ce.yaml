fused_smoothed_linear_ce:
  reference: smoothed_linear_ce.py:reference
  intermediates: low
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    x: [37, 40]
    w: [75, 40]
    targets: {shape: [37], holds: {targets: 75}}
  variants:
    ok_torch:
      op: smoothed_linear_ce.py:ok_torch
    ok_token_chunks:
      op: smoothed_linear_ce.py:ok_token_chunks
    ok_vocabulary_tiles:
      op: smoothed_linear_ce.py:ok_vocabulary_tiles
    ok_compacted_shards:
      op: smoothed_linear_ce.py:ok_compacted_shards
    bad_mean_of_chunk_means:
      op: smoothed_linear_ce.py:bad_mean_of_chunk_means
    bad_padded_smoothing:
      op: smoothed_linear_ce.py:bad_padded_smoothing
    bad_no_maximum:
      op: smoothed_linear_ce.py:bad_no_maximum
    bad_backward_z_term:
      op: smoothed_linear_ce.py:bad_backward_z_term
