fused_forget_pooling:
  reference: forget_pooling.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    x: [3, 69, 24]
    weight: {shape: [60, 24], range: [-0.35, 0.35]}
    bias: [60]
    cell: [3, 20]
  variants:
    ok_torch:
      op: forget_pooling.py:ok_torch
    ok_block_scan:
      op: forget_pooling.py:ok_block_scan
    ok_log_chunks:
      op: forget_pooling.py:ok_log_chunks
    ok_fused:
      op: forget_pooling.py:ok_fused
    bad_exclusive_carry:
      op: forget_pooling.py:bad_exclusive_carry
    bad_last_cell_grad:
      op: forget_pooling.py:bad_last_cell_grad
    bad_narrow_log_sum:
      op: forget_pooling.py:bad_narrow_log_sum
    bad_first_cell:
      op: forget_pooling.py:bad_first_cell
