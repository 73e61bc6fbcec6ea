harness_adam_fp32_moments:
  description: harness.optim.Adam in the modes that keep fp32 moments.
  optimizer: harness.optim.Adam
  reference: &fairscale {rule: adam, eps_on: uncorrected, decay: step_size}
  dtypes: [fp16, bf16]
  steps: 3
  variants:
    mixed: {precision: mixed}
    memory_efficient: {precision: memory_efficient}

harness_adam_full:
  optimizer: harness.optim.Adam
  reference: *fairscale
  args: {precision: full}
  dtypes: fp32
  steps: 3
  examples:
    - {inputs: {param: [1], grad: [1e-6]}, args: {lr: 0.1}, expect: [0.9240253073], rtol: 1e-10}
    - {inputs: {param: [1], grad: [1e-6]}, args: {lr: 0.1, eps_inside_sqrt: true}, expect: [0.9999683772], rtol: 1e-10}
    - {inputs: {param: [1], grad: [1]}, args: {amsgrad: true}, raises: RuntimeError}
    - {inputs: {param: [1], grad: [1]}, args: {betas: [1, 0]}, raises: ValueError}
    - {inputs: {param: [1], grad: [1]}, args: {precision: pure_fp16}, raises: AssertionError}

harness_adam_pure_half:
  description: harness.optim.Adam with 16-bit moments, stored times a scale that backs off when they overflow.
  optimizer: harness.optim.Adam
  reference: *fairscale
  args: {precision: pure_fp16, optim_scale: 2**12}
  state_scale: optim_scale
  dtypes: [fp16, bf16]
  steps: 3
  examples:
    - description: a clean step lets the scale grow, and the moments grow with it
      inputs: {param: [1], grad: [0.5]}
      args: {scale_interval: 1}
      state: {optim_scale: 2**15}
      expect: {optim_scale: 2**16, exp_avg: [3276.8]}
    - description: an overflow halves the scale, and leaves the parameter and the true moments alone
      inputs: {param: [1], grad: [inf]}
      state: {optim_scale: 4, exp_avg: [2], exp_avg_sq: [8]}
      expect: {optim_scale: 2, param: [1], exp_avg: [1], exp_avg_sq: [4]}
    - description: the state explodes, and the scale cannot fall below 1
      inputs: {param: [inf], grad: [inf]}
      state: {optim_scale: 1}
      raises: RuntimeError

master_weights:
  optimizer: harness.optim.MasterWeights
  wraps: {optimizer: torch.optim.AdamW, args: {lr: 1e-3}}
  reference: adamw
  dtypes: [fp16, bf16]
  steps: 3

master_weights_flat:
  optimizer: harness.optim.MasterWeights
  args: {flat: true}
  wraps: {optimizer: torch.optim.SGD, args: {lr: 0.1}}
  reference: sgd
  known:
    - where: scenario == 'missing_gradients'
      kind: accuracy
      reason: a flat master has one state, so a parameter's first gradient is dampened if it comes after the others'
  dtypes: [fp16, bf16]
  steps: 3

grad_scaler:
  description: torch's GradScaler around fused Adam, which unscales inside its kernel.
  optimizer: grad_scaler.py:WithGradScaler
  wraps: {optimizer: torch.optim.Adam, args: {fused: true}}
  reference: adam
  dtypes: [fp16, fp32]
  layouts: contiguous
  steps: 3
