softmax: {op: torch.softmax, inputs: {x: [B, 3]}, args: {dim: -1}, values: [normal, wide], sweep: {B: {max: 16}}}
embedding:
  op: torch.nn.functional.embedding
  inputs: {ids: {shape: [4], integers: [0, 5]}, weight: [5, 3]}
  values: [positive, zeros]
sgd:
  optimizer: torch.optim.SGD
  reference: sgd
  args: {lr: 0.1, momentum: 0.9}
  params: [[5]]
  steps: 2
  layouts: contiguous
  intermediates: low
