adam:
  optimizer: torch.optim.Adam
  reference: adam
  args: {lr: 1e-3}
  variants: &forms
    loop: {foreach: false, intermediates: low}
    foreach: {foreach: true, intermediates: low}
    fused: {fused: true}

adamw:
  optimizer: torch.optim.AdamW
  reference: adamw
  args: {lr: 1e-3}
  variants: *forms
  examples:
    - {inputs: {param: [1], grad: [1e-6]}, args: {lr: 0.1, weight_decay: 0}, expect: [0.9009900990], rtol: 1e-10}
    - {inputs: {param: [1], grad: [1]}, args: {lr: 0.1, weight_decay: 0.1}, steps: 3, expect: [0.6732890030], rtol: 1e-10}
