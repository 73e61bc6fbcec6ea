planted_unstack:
  op: unstack.py:ok_views
  reference: harness.references.movement:unstack
  inputs: {x: [N, 3, 2]}
  args: {dim: 1}
  variants:
    ok_views: {op: unstack.py:ok_views}
    ok_gathered: {op: unstack.py:ok_gathered}
    ok_own_backward: {op: unstack.py:ok_own_backward}
    bad_reversed_grads: {op: unstack.py:bad_reversed_grads}
    bad_last_grad_lost: {op: unstack.py:bad_last_grad_lost}
    bad_grad_through_bf16_fp16: {op: unstack.py:bad_grad_through_bf16_fp16}
    bad_flushed_subnormals_fp16: {op: unstack.py:bad_flushed_subnormals_fp16}
    bad_ignored_offset: {op: unstack.py:bad_ignored_offset}
