tanh: {op: torch.tanh, inputs: {x: [2, N]}, values: [normal], sweep: {N: {multiple_of: 8, max: 72}}}
sgd:
  optimizer: torch.optim.SGD
  reference: sgd
  args: {lr: 0.1}
  params: [[5]]
  steps: 2
  layouts: contiguous
  intermediates: low
