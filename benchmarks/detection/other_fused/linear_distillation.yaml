fused_linear_distillation:
  reference: linear_distillation.py:reference
  intermediates: low
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    x: [35, 24]
    w: [83, 24]
    teacher_x: {shape: [35, 40], grad: false}
    teacher_w: {shape: [83, 40], grad: false}
  variants:
    ok_torch:
      op: linear_distillation.py:ok_torch
    ok_token_chunks:
      op: linear_distillation.py:ok_token_chunks
    ok_one_pass:
      op: linear_distillation.py:ok_one_pass
    ok_vocabulary_shards:
      op: linear_distillation.py:ok_vocabulary_shards
    bad_cross_term_rescale:
      op: linear_distillation.py:bad_cross_term_rescale
    bad_padding_lanes:
      op: linear_distillation.py:bad_padding_lanes
    bad_log_of_zero:
      op: linear_distillation.py:bad_log_of_zero
    bad_backward_input_gain:
      op: linear_distillation.py:bad_backward_input_gain
