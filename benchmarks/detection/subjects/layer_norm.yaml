bench_layer_norm:
  reference: layer_norm.py:reference
  inputs: {x: [B, D], w: [D], b: [D]}
  args: {eps: 1e-5}
  variants:
    ok_torch: {op: layer_norm.py:ok_torch}
    ok_two_pass: {op: layer_norm.py:ok_two_pass}
    ok_welford: {op: layer_norm.py:ok_welford}
    ok_fused_backward: {op: layer_norm.py:ok_fused_backward}
    bad_eps_outside: {op: layer_norm.py:bad_eps_outside}
    bad_one_pass: {op: layer_norm.py:bad_one_pass}
    bad_unbiased: {op: layer_norm.py:bad_unbiased}
    bad_padded_variance: {op: layer_norm.py:bad_padded_variance}
    bad_backward_accumulator_16bit: {op: layer_norm.py:bad_backward_accumulator_16bit}
    bad_backward_mean_term: {op: layer_norm.py:bad_backward_mean_term}
