fused_rwkv_mixing:
  reference: rwkv_mixing.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    r: [39, 28]
    k: [39, 28]
    v: [39, 28]
    decay: {shape: [28], range: [0.05, 1.0]}
    bonus: [28]
  variants:
    ok_torch:
      op: rwkv_mixing.py:ok_torch
    ok_running_average:
      op: rwkv_mixing.py:ok_running_average
    ok_chunked:
      op: rwkv_mixing.py:ok_chunked
    ok_parallel:
      op: rwkv_mixing.py:ok_parallel
    bad_carry_not_decayed:
      op: rwkv_mixing.py:bad_carry_not_decayed
    bad_last_chunk_bonus:
      op: rwkv_mixing.py:bad_last_chunk_bonus
    bad_backward_age:
      op: rwkv_mixing.py:bad_backward_age
    bad_backward_value_gain:
      op: rwkv_mixing.py:bad_backward_value_gain
