fused_decayed_linear_attention:
  reference: decayed_linear_attention.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    q: [2, 4, 69, 12]
    k: [2, 4, 69, 12]
    v: [2, 4, 69, 20]
    decay: {shape: [4], range: [0.9, 0.99]}
    state: [2, 4, 12, 20]
  variants:
    ok_torch:
      op: decayed_linear_attention.py:ok_torch
    ok_chunked:
      op: decayed_linear_attention.py:ok_chunked
    ok_quadratic:
      op: decayed_linear_attention.py:ok_quadratic
    ok_recurrent:
      op: decayed_linear_attention.py:ok_recurrent
    bad_read_decay:
      op: decayed_linear_attention.py:bad_read_decay
    bad_tail_decay:
      op: decayed_linear_attention.py:bad_tail_decay
    bad_truncated_state:
      op: decayed_linear_attention.py:bad_truncated_state
    bad_state_grad_gain:
      op: decayed_linear_attention.py:bad_state_grad_gain
