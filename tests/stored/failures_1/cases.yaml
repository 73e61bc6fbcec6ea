# Each is held to another's formula, so that it fails.
op: {op: torch.add, reference: torch.sub, inputs: {x: [2, 3], y: [2, 3]}, layouts: transposed}
optimizer: {optimizer: torch.optim.SGD, reference: {rule: sgd, maximize: true}, params: [[3]], steps: 2, values: normal}
