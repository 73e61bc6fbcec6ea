fused_delta_rule:
  reference: delta_rule.py:reference
  intermediates: low
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    q: [2, 45, 24]
    k: [2, 45, 24]
    v: [2, 45, 20]
    beta: [2, 45]
  variants:
    ok_torch:
      op: delta_rule.py:ok_torch
    ok_wy_chunks:
      op: delta_rule.py:ok_wy_chunks
    ok_stateless:
      op: delta_rule.py:ok_stateless
    ok_recurrent:
      op: delta_rule.py:ok_recurrent
    bad_inverse_lacks_a_doubling:
      op: delta_rule.py:bad_inverse_lacks_a_doubling
    bad_norm_without_eps:
      op: delta_rule.py:bad_norm_without_eps
    bad_backward_key_read_term:
      op: delta_rule.py:bad_backward_key_read_term
    bad_backward_beta_gain:
      op: delta_rule.py:bad_backward_beta_gain
