planted_weight_norm:
  op: weight_norm.py:ok_rsqrt
  reference: harness.references.weight_norm:weight_norm
  inputs: {v: [3, D], g: [3, 1]}
  args: {dim: 0}
  intermediates: fp32
  variants:
    ok_rsqrt: {op: weight_norm.py:ok_rsqrt}
    ok_blocked: {op: weight_norm.py:ok_blocked}
    ok_low: {op: weight_norm.py:ok_low, intermediates: low}
    bad_accumulator_16bit: {op: weight_norm.py:bad_accumulator_16bit}
    bad_truncating_cast_16bit: {op: weight_norm.py:bad_truncating_cast_16bit}
    bad_saved_norm_16bit: {op: weight_norm.py:bad_saved_norm_16bit}
    bad_added_eps: {op: weight_norm.py:bad_added_eps}
    bad_detached_norm: {op: weight_norm.py:bad_detached_norm}
