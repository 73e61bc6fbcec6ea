clip_grad_norm: &clipping
  op: composed.py:clip_grad_norm
  backend: eager
  reference: harness.references.clipping:clip_by_norm
  inputs: {grads: {shape: [3, N], count: 2}}
  args: {max_norm: 1}
  variants: {loop: {foreach: false}, foreach: {foreach: true}}
  intermediates: low
  backward: false

clip_grad_value:
  op: composed.py:clip_grad_value
  backend: eager
  inputs: {grads: {shape: [N], count: 2}}
  args: {clip_value: 0.5}
  variants: {loop: {foreach: false}, foreach: {foreach: true}}
  backward: false
