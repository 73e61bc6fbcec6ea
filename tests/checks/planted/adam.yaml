planted_adam:
  optimizer: adam.py:OkTextbook
  reference: adam
  args: {lr: 1e-2, weight_decay: 1e-2}
  steps: 4
  variants:
    ok_textbook: {optimizer: adam.py:OkTextbook}
    ok_folded: {optimizer: adam.py:OkFolded}
    ok_lerp: {optimizer: adam.py:OkLerp}
    bad_eps_inside_root: {optimizer: adam.py:BadEpsInsideRoot}
    bad_eps_before_correction: {optimizer: adam.py:BadEpsBeforeCorrection}
    bad_no_bias_correction: {optimizer: adam.py:BadNoBiasCorrection}
    bad_decoupled_decay: {optimizer: adam.py:BadDecoupledDecay}
    bad_shared_step: {optimizer: adam.py:BadSharedStep}
