# Each case gives the op, a reference, shapes and the domains that the op needs. None names its trigger.
# Every `faulty` variant should fail, and every `control` should pass.

R01_softcap_attention:
  description: "https://github.com/vllm-project/vllm/issues/56578"
  op: kernels.py:softcap_control
  reference: kernels.py:softcap_ref
  inputs: {q: [T, D], k: [S, D], v: [S, D]}
  dtypes: [bf16]
  backward: false  # an inference kernel
  variants:
    faulty: {op: "kernels.py:softcap_faulty"}
    control: {op: "kernels.py:softcap_control"}

R02_merge_states:
  description: "https://github.com/flashinfer-ai/flashinfer/issues/4051"
  op: kernels.py:merge_control
  reference: kernels.py:merge_ref
  inputs: {out_a: [T, D], lse_a: [T], out_b: [T, D], lse_b: [T]}
  dtypes: [fp32]
  backward: false  # an inference kernel
  variants:
    faulty: {op: "kernels.py:merge_faulty"}
    control: {op: "kernels.py:merge_control"}

R03_routing_weights:
  description: "https://github.com/flashinfer-ai/flashinfer/pull/3875"
  op: kernels.py:routing_control
  reference: kernels.py:routing_ref
  inputs: {logits: [T, E], bias: [E], experts: {shape: [T, 4], integers: [0, E]}}
  dtypes: [fp32]
  backward: false  # an inference kernel
  variants:
    faulty: {op: "kernels.py:routing_faulty"}
    control: {op: "kernels.py:routing_control"}

R04_layer_norm:
  description: "https://github.com/unslothai/unsloth/pull/1867"
  op: kernels.py:layer_norm_control
  reference: kernels.py:layer_norm_ref
  inputs: {x: [B, N], w: [N], b: [N]}
  dtypes: [bf16]
  variants:
    faulty: {op: "kernels.py:layer_norm_faulty"}
    control: {op: "kernels.py:layer_norm_control"}

R05_gemma_norm:
  description: "https://github.com/linkedin/Liger-Kernel/pull/1462"
  op: kernels.py:gemma_norm_control
  reference: kernels.py:gemma_norm_ref
  inputs: {x: [B, N], w: [N]}
  dtypes: [bf16]
  variants:
    faulty: {op: "kernels.py:gemma_norm_faulty"}
    control: {op: "kernels.py:gemma_norm_control"}

R06_causal_conv:
  description: "https://github.com/fla-org/flash-linear-attention/issues/1140"
  op: kernels.py:conv_control
  reference: kernels.py:conv_ref
  inputs: {x: [B, T, D], w: [4, D], state: [B, 3, D]}
  dtypes: [fp32]
  variants:
    faulty: {op: "kernels.py:conv_faulty"}
    control: {op: "kernels.py:conv_control"}

R07_output_gate:
  description: "https://github.com/fla-org/flash-linear-attention/issues/906"
  op: kernels.py:gate_control
  reference: kernels.py:gate_ref
  inputs: {o: [B, T, H, D], r: [B, T, H, D], k: [B, T, H, D], r_k: [H, D], v: [B, T, H, D], g: [B, T, H, D]}
  dtypes: [bf16]
  backward: false  # only the forward is rebuilt
  variants:
    faulty: {op: "kernels.py:gate_faulty"}
    control: {op: "kernels.py:gate_control"}

R08_rms_norm:
  description: "https://github.com/ModelTC/LightLLM/pull/1468"
  op: kernels.py:rms_norm_control
  reference: kernels.py:rms_norm_ref
  inputs: {x: [B, N], w: [N]}
  dtypes: [fp16]
  backward: false  # an inference kernel
  variants:
    faulty: {op: "kernels.py:rms_norm_faulty"}
    control: {op: "kernels.py:rms_norm_control"}

R09_linear_cross_entropy:
  description: "https://github.com/linkedin/Liger-Kernel/pull/830"
  op: kernels.py:linear_loss_control
  reference: kernels.py:linear_loss_ref
  inputs: {x: [T, D], w: [V, D], target: {shape: [T], integers: [0, V]}}
  dtypes: [bf16]
  variants:
    faulty: {op: "kernels.py:linear_loss_faulty"}
    control: {op: "kernels.py:linear_loss_control"}

R10_adamw:
  description: "https://github.com/bitsandbytes-foundation/bitsandbytes/pull/2040"
  optimizer: kernels.py:AdamWControl
  reference: adamw
  args: {lr: 0.001, weight_decay: 0.1}
  dtypes: [fp32]
  variants:
    faulty: {optimizer: "kernels.py:AdamWFaulty"}
    control: {optimizer: "kernels.py:AdamWControl"}
