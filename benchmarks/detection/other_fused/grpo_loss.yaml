fused_grpo_loss:
  reference: grpo_loss.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    logits: [6, 21, 43]
    tokens: {shape: [6, 21], integers: [0, 43]}
    lengths: {shape: [6], holds: {lengths: 21}}
    old_logps: {shape: [6, 21], range: [-5, -3.5], grad: false}
    frozen_logps: {shape: [6, 21], range: [-5, -3.5], grad: false}
    advantages: {shape: [6], grad: false}
  variants:
    ok_torch:
      op: grpo_loss.py:ok_torch
    ok_online:
      op: grpo_loss.py:ok_online
    ok_answer_by_answer:
      op: grpo_loss.py:ok_answer_by_answer
    ok_vocabulary_shards:
      op: grpo_loss.py:ok_vocabulary_shards
    bad_symmetric_clip:
      op: grpo_loss.py:bad_symmetric_clip
    bad_last_tile_rescale:
      op: grpo_loss.py:bad_last_tile_rescale
    bad_loss_gain:
      op: grpo_loss.py:bad_loss_gain
    bad_backward_kl_term:
      op: grpo_loss.py:bad_backward_kl_term
