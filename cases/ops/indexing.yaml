embedding:
  op: F.embedding
  reference: harness.references.products:embedding
  inputs: {index: &rows {shape: [N], integers: [0, 5]}, w: [5, 3]}
  known:
    - &accumulator
      dtype: [fp16, bf16]
      output: grad
      kind: [accuracy, nonfinite]
      device: cpu
      reason: the terms of a repeated index are added in 16 bits (see docs/findings.md)
    - {<<: *accumulator, device: cuda, kind: accuracy, where: N <= 3072}

embedding_bag:
  op: F.embedding_bag
  reference: harness.references.products:embedding_bag
  inputs: &bags {index: {shape: [3, N], integers: [0, 5]}, w: [5, 3]}
  args: {mode: mean}
  # A bag's gradient is one value thousands of times. Such runs drift in fp32, and then cancel each other.
  summation: textbook
  known: [{<<: *accumulator, output: [out, grad], kind: [accuracy, nonfinite, bias]}]

embedding_bag_by_frequency:
  op: F.embedding_bag
  reference: harness.references.products:embedding_bag
  inputs: *bags
  args: {mode: sum, scale_grad_by_freq: true}
  dtypes: fp32
  known:
    - output: grad
      kind: accuracy
      torch: <2.14
      reason: the backward divides by the count of another index (see docs/findings.md)

index: {op: torch.Tensor.__getitem__, inputs: {x: [5, 3], index: *rows}, known: [*accumulator]}

index_select:
  op: torch.index_select
  inputs: {x: [5, 3], index: *rows}
  call: [x, 0, index]
  known: [&atomics {<<: *accumulator, device: cuda}]

index_add:
  op: torch.index_add
  inputs: &added {x: [5, 3], index: *rows, source: [N, 3]}
  call: [x, 0, index, source]
  known: [{<<: *atomics, output: out}]

index_put:
  op: torch.index_put
  inputs: *added
  call: [x, [index], source]
  args: {accumulate: true}
  known: [{<<: *accumulator, output: out}]

gather:
  op: torch.gather
  inputs: {x: [3, 5], index: &columns {shape: [3, N], integers: [0, 5]}}
  call: [x, 1, index]
  known: [*atomics]

scatter_add:
  op: torch.scatter_add
  inputs: {x: [3, 5], index: *columns, source: [3, N]}
  call: [x, 1, index, source]
  known: [{<<: *atomics, output: out}]

scatter:
  description: Where an index repeats, torch leaves open which value stays. So none does.
  op: torch.scatter
  inputs: {x: [N], index: {shape: [N], holds: permutation}, source: [N]}
  call: [x, 0, index, source]

masked_fill: {op: torch.masked_fill, inputs: &masked {x: [3, N], mask: {shape: [3, N], dtype: bool}}, args: {value: -2}}
masked_select: {op: torch.masked_select, inputs: *masked}
