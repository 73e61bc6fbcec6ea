# GPU kernels want a head size that is a multiple of 8.

attention: &attention
  op: F.scaled_dot_product_attention
  reference: harness.references.attention:attention
  inputs: {q: [1, 2, 5, 8], k: [1, 2, S, 8], v: [1, 2, S, 8]}
  # On CUDA in fp32, a shifted input kills the context, which known cannot accept. The next case has the other dtypes.
  layouts: [contiguous, transposed, strided, expanded, channels_last]
  known:
    - device: cuda
      dtype: [fp16, bf16]
      output: grad
      layout: expanded
      kind: [accuracy, nonfinite]
      reason: cuDNN's backward reads an upstream gradient with the strides of an earlier call's (see docs/findings.md)

attention_misaligned:
  <<: *attention
  dtypes: [fp16, bf16]
  layouts: [contiguous, shifted]
  values: [normal, positive]
  sweep: {S: {max: 130}}
  known:
    - device: cuda
      layout: shifted
      kind: [accuracy, nonfinite]
      reason: cuDNN's attention misreads an input that is not aligned to 16 bytes (see docs/findings.md)

attention_causal:
  <<: *attention
  inputs: {q: [1, 1, T, 8], k: [1, 1, T, 8], v: [1, 1, T, 8]}
  args: {is_causal: true}
  sweep: {T: {max: 130}}

attention_biased:
  <<: *attention
  inputs: {q: [1, 1, 5, 8], k: [1, 1, S, 8], v: [1, 1, S, 8], attn_mask: {shape: [5, S], grad: false}}
  sweep: &short {S: {max: 130}}

attention_grouped:
  <<: *attention
  inputs: {q: [1, 4, 5, 8], k: [1, 2, S, 8], v: [1, 2, S, 8]}
  args: {enable_gqa: true}
  sweep: *short

rotary:
  description: On the two halves of a head, with cosines and sines in the input's dtype.
  op: composed.py:rotary
  backend: eager
  reference: harness.references.attention:rotary
  inputs: &heads {x: [2, T, 8]}
  intermediates: low

rotary_interleaved:
  description: On neighbouring pairs, as a complex product in fp32.
  op: composed.py:rotary_complex
  backend: eager
  reference: harness.references.attention:rotary
  inputs: *heads
  args: {interleaved: true}
