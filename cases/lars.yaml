lars:
  optimizer: harness.optim.LARS
  wraps: {optimizer: torch.optim.SGD, args: {lr: 0.1, momentum: 0.9, weight_decay: 1e-4}}
  reference: lars
  # The scaled gradient reaches SGD in the parameter's dtype.
  intermediates: low
  examples:
    - inputs: {param: [[3, 4]], grad: [[0.6, -0.8]]}
      args: {lr: 1, momentum: 0, weight_decay: 0.1}
      expect: [[2.99700000002, 4.001333333324]]
      rtol: 1e-11

lars_adaptive_lr:
  description: The trust ratio, with the known answers of torchlars's tests.
  op: harness.optim.compute_adaptive_lr
  reference: harness.references.rules.layerwise:trust_ratio
  inputs:
    param_norm: {shape: [N], range: [0, inf]}
    grad_norm: {shape: [N], range: [0, inf]}
  args: {weight_decay: $decay, eps: $eps, trust_coef: 1e-3}
  sweep:
    - {decay: 1e-4, eps: 1e-8}
    - {decay: 0.1, eps: 1e-3}
  dtypes: [fp16, bf16, fp32, fp64]
  backward: false
  examples:
    - {inputs: {param_norm: 1, grad_norm: 1}, args: {weight_decay: 1, eps: 2, trust_coef: 1}, expect: 0.25, rtol: 0}
    - {inputs: {param_norm: 0, grad_norm: 1}, args: {weight_decay: 1, eps: 1, trust_coef: 1}, expect: 1, rtol: 0}
    - {inputs: {param_norm: 1, grad_norm: 0}, args: {weight_decay: 1, eps: 1, trust_coef: 1}, expect: 1, rtol: 0}
    - description: as published, to six digits
      inputs: &norms {param_norm: 1.234, grad_norm: 5.678}
      args: &usual {weight_decay: 1e-4, eps: 1e-8, trust_coef: 1e-3}
      expect: 0.000217325
      rtol: 1e-5
    - description: to enough digits that dropping the decay or eps would show
      inputs: *norms
      args: *usual
      expect: 2.1732532227579745e-4
      rtol: 1e-14
