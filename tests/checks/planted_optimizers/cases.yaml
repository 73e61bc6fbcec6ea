planted_sgd:
  optimizer: subjects.py:Sgd
  reference: sgd
  args: {lr: 5e-2, momentum: 0.9, dampening: 0.1, weight_decay: 1e-2}
  steps: 3
  dtypes: [bf16, fp32]
  variants:
    ok_fp32_state: {optimizer: subjects.py:Sgd}
    ok_foreach: {optimizer: subjects.py:SgdForeach}
    bad_dampens_first: {optimizer: subjects.py:SgdDampensFirst}
    bad_cached_lr: {optimizer: subjects.py:SgdCachedLr}
    bad_first_group_decay: {optimizer: subjects.py:SgdFirstGroupDecay}
    bad_decay_left_in_grad: {optimizer: subjects.py:SgdDecayLeftInGrad}
    bad_coasts: {optimizer: subjects.py:SgdCoasts}
    bad_buffer_aliases_grad: {optimizer: subjects.py:SgdBufferAliasesGrad}

planted_adam_amsgrad:
  optimizer: subjects.py:Amsgrad
  reference: adam
  args: {lr: 1e-2, weight_decay: 1e-2, amsgrad: true}
  steps: 3
  dtypes: [bf16, fp32]
  variants:
    ok_folded: {optimizer: subjects.py:Amsgrad}
    bad_short_memory: {optimizer: subjects.py:AmsgradShortMemory}
    bad_peak_lost_on_load: {optimizer: subjects.py:AmsgradPeakLostOnLoad}
    bad_step_lost_on_load: {optimizer: subjects.py:AmsgradStepLostOnLoad}

planted_adamw:
  optimizer: subjects.py:AdamW
  reference: adamw
  args: {lr: 1e-3, weight_decay: 1e-2}
  steps: 3
  dtypes: [bf16, fp32]
  variants:
    ok_master: {optimizer: subjects.py:AdamWMaster}
    ok_stochastic: {optimizer: subjects.py:AdamWStochastic, rounding: stochastic}
    bad_decay_last: {optimizer: subjects.py:AdamWDecayLast}
    bad_spares_scalars: {optimizer: subjects.py:AdamWSparesScalars}
    bad_late_closure: {optimizer: subjects.py:AdamWLateClosure}
    bad_writes_to_copy: {optimizer: subjects.py:AdamWWritesToCopy}
    bad_one_dtype: {optimizer: subjects.py:AdamWOneDtype}

planted_rmsprop:
  optimizer: subjects.py:Rmsprop
  reference: rmsprop
  args: {lr: 1e-2, momentum: 0.9, weight_decay: 1e-2}
  steps: 3
  dtypes: [bf16, fp32]
  variants:
    ok_low: {optimizer: subjects.py:RmspropLow, intermediates: low}
    bad_eps_as_floor: {optimizer: subjects.py:RmspropEpsAsFloor}
    bad_skips_zero_grad: {optimizer: subjects.py:RmspropSkipsZeroGrad}

planted_adagrad:
  optimizer: subjects.py:Adagrad
  reference: adagrad
  args: {lr: 1e-2, lr_decay: 1e-3, weight_decay: 1e-2}
  steps: 3
  dtypes: [bf16, fp32]
  variants:
    ok_reciprocal: {optimizer: subjects.py:Adagrad}
    bad_decays_early: {optimizer: subjects.py:AdagradDecaysEarly}
    bad_grad_in_memory_order: {optimizer: subjects.py:AdagradGradInMemoryOrder}

planted_nadam:
  optimizer: subjects.py:Nadam
  reference: nadam
  args: {lr: 2e-3, weight_decay: 1e-2}
  steps: 3
  dtypes: [bf16, fp32]
  variants:
    ok_fp32_state: {optimizer: subjects.py:Nadam}
    bad_no_lookahead: {optimizer: subjects.py:NadamNoLookahead}

planted_lion:
  optimizer: subjects.py:Lion
  reference: lion
  args: {lr: 1e-4, weight_decay: 1e-1}
  steps: 3
  dtypes: [bf16, fp32]
  variants:
    ok_lerp: {optimizer: subjects.py:Lion}
    bad_zero_is_positive: {optimizer: subjects.py:LionZeroIsPositive}
    bad_averages_first: {optimizer: subjects.py:LionAveragesFirst}

planted_lamb:
  optimizer: subjects.py:Lamb
  reference: lamb
  args: {lr: 1e-2, weight_decay: 1e-2}
  steps: 3
  dtypes: [bf16, fp32]
  variants:
    ok_fp32_state: {optimizer: subjects.py:Lamb}
    bad_stuck_at_zero: {optimizer: subjects.py:LambStuckAtZero}
    bad_capped_trust: {optimizer: subjects.py:LambCappedTrust}
