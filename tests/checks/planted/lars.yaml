planted_lars:
  optimizer: lars.py:OkPlain
  reference: lars
  args: {lr: 0.5, momentum: 0.9, weight_decay: 1e-2, trust_coef: 0.02, eps: 1e-8}
  steps: 4
  variants:
    ok_plain: {optimizer: lars.py:OkPlain}
    ok_norm_of_norms: {optimizer: lars.py:OkNormOfNorms}
    ok_distributed: {optimizer: lars.py:OkDistributed}
    bad_zero_guard: {optimizer: lars.py:BadZeroGuard}
    bad_ratio_skipped_for_vectors: {optimizer: lars.py:BadRatioSkippedForVectors}
    bad_decay_not_in_ratio: {optimizer: lars.py:BadDecayNotInRatio}
    bad_unscaled_decay: {optimizer: lars.py:BadUnscaledDecay}
    bad_narrow_squares_fp16: {optimizer: lars.py:BadNarrowSquares}
