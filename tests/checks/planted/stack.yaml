planted_stack:
  op: stack.py:ok_cat
  reference: harness.references.movement:stack
  inputs:
    tensors: {shape: [N, 5], count: 3}
  args: {dim: 1}
  tolerance: exact
  variants:
    ok_cat: {op: stack.py:ok_cat}
    ok_widened: {op: stack.py:ok_widened}
    ok_own_backward: {op: stack.py:ok_own_backward}
    bad_swapped_grads: {op: stack.py:bad_swapped_grads}
    bad_grad_through_fp16_fp32: {op: stack.py:bad_grad_through_fp16_fp32}
    bad_through_fp16_bf16: {op: stack.py:bad_through_fp16_bf16}
    bad_dropped_tail: {op: stack.py:bad_dropped_tail}
    bad_ignored_strides: {op: stack.py:bad_ignored_strides}
