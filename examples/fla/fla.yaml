# flash-linear-attention's kernels, as installed: harness run examples/fla. See docs/libraries.md.
# 70 tokens are one chunk and a part of the next. Small keys keep the state near 1, and gates near 1 keep it alive.

fla_chunk_gla:
  <<: &fla {requires: fla, dtypes: [fp16, bf16], values: [normal, positive], layouts: contiguous}
  op: fla.ops.gla:chunk_gla
  reference: references.py:gated_linear_attention
  inputs:
    q: [1, 70, 1, 16]
    k: {shape: [1, 70, 1, 16], range: [-0.5, 0.5]}
    v: [1, 70, 1, 16]
    log_gate: {shape: [1, 70, 1, 16], range: [-0.25, 0]}
  args: {scale: 0.25}

fla_chunk_simple_gla: &simple_gla
  <<: *fla
  op: fla.ops.simple_gla:chunk_simple_gla
  reference: references.py:simple_gla
  inputs:
    q: [1, 70, 1, 16]
    k: {shape: [1, 70, 1, 16], range: [-0.5, 0.5]}
    v: [1, 70, 1, 16]
    log_gate: {shape: [1, 70, 1], range: [-0.25, 0]}
  args: {scale: 0.25}

fla_chunk_simple_gla_in_fp32:
  <<: *simple_gla
  dtypes: fp32
  intermediates: tf32   # the default of tl.dot

fla_chunk_simple_gla_packed:
  <<: *simple_gla
  reference: references.py:packed_simple_gla
  inputs:
    q: [1, 20, 1, 16]
    k: {shape: [1, 20, 1, 16], range: [-0.5, 0.5]}
    v: [1, 20, 1, 16]
    log_gate: {shape: [1, 20, 1], range: [-0.25, 0]}
    cu_seqlens: {shape: [4], holds: {cu_seqlens: 20}, keyword: true}

fla_chunk_gated_delta_rule:
  <<: *fla
  op: fla.ops.gated_delta_rule:chunk_gated_delta_rule
  reference: references.py:gated_delta_rule
  inputs:
    q: [1, 70, 1, 16]
    k: {shape: [1, 70, 1, 16], range: [-0.25, 0.25]}
    v: [1, 70, 1, 16]
    log_gate: {shape: [1, 70, 1], range: [-0.25, 0]}
    beta: {shape: [1, 70, 1], range: [0, 1]}
  args: {scale: 0.25}

fla_recurrent_hgrn:
  <<: *fla
  op: fla.ops.hgrn:fused_recurrent_hgrn
  reference: references.py:hgrn
  dtypes: [fp16, bf16, fp32]
  inputs:
    x: [1, 9, 20]
    log_gate: {shape: [1, 9, 20], range: [-0.25, 0]}
