fused_quantized_lora:
  reference: quantized_lora.py:reference
  intermediates: low
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    x: [19, 200]
    codes: {shape: [200, 21], integers: [0, 15]}
    zeros: {shape: [7, 21], integers: [6, 9]}
    scales: {shape: [7, 21], range: [0.01, 0.03], grad: false}
    a: [200, 8]
    b: [8, 21]
  variants:
    ok_torch:
      op: quantized_lora.py:ok_torch
    ok_dequantized_tiles:
      op: quantized_lora.py:ok_dequantized_tiles
    ok_scaled_after:
      op: quantized_lora.py:ok_scaled_after
    ok_merged:
      op: quantized_lora.py:ok_merged
    bad_last_group_scale:
      op: quantized_lora.py:bad_last_group_scale
    bad_narrow_accumulator:
      op: quantized_lora.py:bad_narrow_accumulator
    bad_backward_adapter_path:
      op: quantized_lora.py:bad_backward_adapter_path
    bad_backward_adapter_gain:
      op: quantized_lora.py:bad_backward_adapter_gain
