fused_ring_attention:
  reference: ring_attention.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    q: [2, 88, 24]
    k: [2, 88, 24]
    v: [2, 88, 24]
  variants:
    ok_torch:
      op: ring_attention.py:ok_torch
    ok_ring:
      op: ring_attention.py:ok_ring
    ok_zigzag:
      op: ring_attention.py:ok_zigzag
    ok_striped:
      op: ring_attention.py:ok_striped
    bad_16_bit_lse:
      op: ring_attention.py:bad_16_bit_lse
    bad_merge_overflow:
      op: ring_attention.py:bad_merge_overflow
    bad_striped_diagonal:
      op: ring_attention.py:bad_striped_diagonal
    bad_backward_last_hop:
      op: ring_attention.py:bad_backward_last_hop
