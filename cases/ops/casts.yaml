# A cast must round correctly, which the derived bound of zero asks for. The casts of fp8 are in ../fp8.yaml.

cast_to_fp16: &cast
  op: ../fp8.py:cast
  backend: eager
  reference: ../fp8.py:unchanged
  inputs: {x: [3, N]}
  args: {to: torch.float16}
  outputs: {out: {dtype: fp16}}

cast_to_bf16: {<<: *cast, args: {to: torch.bfloat16}, outputs: {out: {dtype: bf16}}}
cast_to_fp32: {<<: *cast, args: {to: torch.float32}, outputs: {out: {dtype: fp32}}, dtypes: [fp16, bf16], backward: false}
cast_to_int32: {op: torch.Tensor.int, inputs: {x: {shape: [N], range: [-2e9, 2e9]}}, backward: false}
