fused_latent_attention:
  reference: latent_attention.py:reference
  intermediates: low
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    q: [3, 35, 16]
    q_pos: [3, 35, 8]
    latent: [35, 24]
    k_pos: [35, 8]
    w_k: [3, 24, 16]
    w_v: [3, 24, 16]
  variants:
    ok_torch:
      op: latent_attention.py:ok_torch
    ok_absorbed:
      op: latent_attention.py:ok_absorbed
    ok_recomputed:
      op: latent_attention.py:ok_recomputed
    ok_by_head:
      op: latent_attention.py:ok_by_head
    bad_absorbed_scale:
      op: latent_attention.py:bad_absorbed_scale
    bad_mask_at_block_edge:
      op: latent_attention.py:bad_mask_at_block_edge
    bad_fp8_latent:
      op: latent_attention.py:bad_fp8_latent
    bad_backward_shared_key:
      op: latent_attention.py:bad_backward_shared_key
