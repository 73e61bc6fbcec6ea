fused_householder_state:
  reference: householder_state.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    q: [2, 2, 61, 12]
    k: [2, 2, 61, 12]
    v: [2, 2, 61, 10]
    gate: {shape: [2, 2, 61, 12], range: [0.7, 0.99]}
    beta: {shape: [2, 2, 61], range: [0.1, 1.9]}
  variants:
    ok_torch:
      op: householder_state.py:ok_torch
    ok_chunk_solve:
      op: householder_state.py:ok_chunk_solve
    ok_chunk_transitions:
      op: householder_state.py:ok_chunk_transitions
    ok_recurrent:
      op: householder_state.py:ok_recurrent
    bad_carry_gate:
      op: householder_state.py:bad_carry_gate
    bad_narrow_log_sum:
      op: householder_state.py:bad_narrow_log_sum
    bad_unfaded_key_grad:
      op: householder_state.py:bad_unfaded_key_grad
    bad_beta_grad_gain:
      op: householder_state.py:bad_beta_grad_gain
