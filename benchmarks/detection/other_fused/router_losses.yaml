fused_router_losses:
  reference: router_losses.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    x: [1003, 24]
    router: [10, 24]
    mask: {shape: [1003], holds: {mask: keep, min: 1}}
  variants:
    ok_torch:
      op: router_losses.py:ok_torch
    ok_token_tiles:
      op: router_losses.py:ok_token_tiles
    ok_per_token_cost:
      op: router_losses.py:ok_per_token_cost
    ok_expert_shards:
      op: router_losses.py:ok_expert_shards
    bad_padding_in_z_loss:
      op: router_losses.py:bad_padding_in_z_loss
    bad_low_accumulator:
      op: router_losses.py:bad_low_accumulator
    bad_backward_z_factor:
      op: router_losses.py:bad_backward_z_factor
    bad_backward_token_tail:
      op: router_losses.py:bad_backward_token_tail
