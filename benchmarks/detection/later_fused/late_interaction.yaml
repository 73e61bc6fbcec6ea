fused_late_interaction:
  reference: late_interaction.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    queries: [19, 27, 24]
    docs: [19, 43, 24]
  variants:
    ok_torch:
      op: late_interaction.py:ok_torch
    ok_tiled:
      op: late_interaction.py:ok_tiled
    ok_packed:
      op: late_interaction.py:ok_packed
    ok_saved_winners:
      op: late_interaction.py:ok_saved_winners
    bad_zero_floor:
      op: late_interaction.py:bad_zero_floor
    bad_padding_edge:
      op: late_interaction.py:bad_padding_edge
    bad_narrow_similarities:
      op: late_interaction.py:bad_narrow_similarities
    bad_doc_gain:
      op: late_interaction.py:bad_doc_gain
