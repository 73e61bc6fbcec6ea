relu: {op: F.relu, reference: harness.references.activations:relu, inputs: &matrix {x: [3, N]}}
relu6: {op: F.relu6, inputs: &one {x: [N]}}
leaky_relu: {op: F.leaky_relu, reference: harness.references.activations:leaky_relu, inputs: *one}
prelu: {op: F.prelu, inputs: {x: [B, 5], w: [5]}}
elu: {op: F.elu, reference: harness.references.activations:elu, inputs: *one}
selu: {op: F.selu, inputs: *one}
gelu: {op: F.gelu, reference: harness.references.activations:gelu, inputs: *matrix}
gelu_tanh: {op: F.gelu, reference: harness.references.activations:gelu, inputs: *one, args: {approximate: tanh}}
silu: {op: F.silu, reference: harness.references.activations:silu, inputs: *matrix}
mish: {op: F.mish, inputs: *one}
sigmoid: {op: torch.sigmoid, reference: harness.references.activations:sigmoid, inputs: *one}
tanh: {op: torch.tanh, reference: harness.references.activations:tanh, inputs: *one}
softplus: {op: F.softplus, reference: harness.references.activations:softplus, inputs: *one}
logsigmoid: {op: F.logsigmoid, inputs: *one}
hardswish: {op: F.hardswish, inputs: *one}
hardsigmoid: {op: F.hardsigmoid, inputs: *one}
hardtanh: {op: F.hardtanh, inputs: *one}
glu: {op: F.glu, inputs: {x: [3, 2 * N]}}
swiglu:
  op: composed.py:swiglu
  backend: eager
  reference: harness.references.activations:swiglu
  inputs: {gate: [N], up: [N]}
  intermediates: low
