scaled: {op: torch.mul, inputs: {x: [2000, 16], w: [16]}, values: normal, layouts: contiguous}
loss:
  op: torch.nn.functional.cross_entropy
  inputs: {x: [2000, 16], labels: {shape: [2000], integers: [0, 16]}}
  values: normal
  layouts: contiguous
