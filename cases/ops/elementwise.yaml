add: {op: torch.add, inputs: {a: [3, N], b: [3, N]}, args: {alpha: 0.3}, intermediates: low}
add_bias: {op: torch.add, inputs: &broadcast {x: [B, 5], b: [5]}}
sub: {op: torch.sub, inputs: &flat {a: [N], b: [N]}}
mul: {op: torch.mul, inputs: *broadcast}

div:
  op: torch.div
  inputs: *flat
  known:
    - &overflow
      dtype: fp16
      output: grad
      kind: nonfinite
      reason: a step of the backward formula overflows fp16, though the gradient does not (see docs/findings.md)

abs: {op: torch.abs, inputs: &one {x: [N]}}
reciprocal: {op: torch.reciprocal, inputs: *one, known: [*overflow]}
sqrt: {op: torch.sqrt, inputs: &positive {x: {shape: [N], range: [0, inf]}}}
rsqrt: {op: torch.rsqrt, inputs: *positive, intermediates: low, known: [*overflow]}
square: {op: torch.square, inputs: *one}
pow: {op: torch.pow, inputs: *positive, args: {exponent: 1.5}}
exp: {op: torch.exp, inputs: *one}

expm1:
  op: torch.expm1
  reference: harness.references.activations:expm1
  inputs: *one
  known:
    - *overflow
    - output: grad
      kind: accuracy
      reason: the backward adds 1 to the result, which cancels for a negative x (see docs/findings.md)

log: {op: torch.log, inputs: *positive}
log2: {op: torch.log2, inputs: *positive}
log1p: {op: torch.log1p, inputs: {x: {shape: [N], range: [-1, inf]}}}
sin: {op: torch.sin, inputs: *one}
cos: {op: torch.cos, inputs: *one}

atan2:
  op: torch.atan2
  inputs: *flat
  known:
    - *overflow
    - &lost {<<: *overflow, kind: accuracy, values: large}

sinh:
  op: torch.sinh
  inputs: *one
  known:
    - *overflow
    - dtype: [bf16, fp32]
      device: cpu
      cpu_capability: [avx2, avx512]
      kind: nonfinite
      values: [large, wide]
      reason: the vector kernel overflows from 88.7 on, where exp does, and sinh is finite up to 89.4 (see docs/findings.md)

erf:
  op: torch.erf
  inputs: *one
  known:
    - dtype: [fp16, bf16]
      device: cpu
      cpu_capability: [avx2, avx512]
      output: out
      kind: accuracy
      reason: the 16-bit kernel has an absolute error of 1e-7, which swamps a small result (see docs/findings.md)

erfinv: {op: torch.erfinv, inputs: {x: {shape: [N], range: [-1, 1]}}}
clamp: {op: torch.clamp, inputs: *one, args: {min: -0.5, max: 0.75}}
maximum: {op: torch.maximum, inputs: *flat}
minimum: {op: torch.minimum, inputs: *flat}
where: {op: torch.where, inputs: {condition: {shape: [N], dtype: bool}, <<: *flat}}
lerp: {op: torch.lerp, inputs: *flat, args: {weight: 0.1}}
addcmul: {op: torch.addcmul, inputs: &three {x: [N], <<: *flat}, args: {value: 0.3}}
addcdiv: {op: torch.addcdiv, inputs: *three, args: {value: 0.3}, known: [*overflow, *lost]}
floor: {op: torch.floor, inputs: *one, backward: false}
round: {op: torch.round, inputs: *one, backward: false}
remainder: {op: torch.remainder, inputs: *flat, known: [*overflow]}
logaddexp: {op: torch.logaddexp, inputs: *flat, known: [{<<: *overflow, kind: accuracy, values: [wide, large]}]}
