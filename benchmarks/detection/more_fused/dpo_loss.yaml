fused_dpo_loss:
  reference: dpo_loss.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    logits: [2, 5, 11, 37]
    tokens: {shape: [2, 5, 11], integers: [0, 36]}
    lengths: {shape: [2, 5], integers: [6, 10]}
    frozen_logps: {shape: [2, 5], range: [-40, -25], grad: false}
  variants:
    ok_torch:
      op: dpo_loss.py:ok_torch
    ok_online:
      op: dpo_loss.py:ok_online
    ok_gradient_in_forward:
      op: dpo_loss.py:ok_gradient_in_forward
    ok_vocabulary_shards:
      op: dpo_loss.py:ok_vocabulary_shards
    bad_padding_token:
      op: dpo_loss.py:bad_padding_token
    bad_last_block_rescale:
      op: dpo_loss.py:bad_last_block_rescale
    bad_loss_gain:
      op: dpo_loss.py:bad_loss_gain
    bad_backward_vocabulary_tail:
      op: dpo_loss.py:bad_backward_vocabulary_tail
