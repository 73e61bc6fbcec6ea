fused_lambda_returns:
  reference: lambda_returns.py:reference
  dtypes: [fp16, bf16]
  layouts: [contiguous]
  inputs:
    rewards: [22, 45]
    values: [22, 46]
    discount: {shape: [22, 45], range: [0.95, 0.999]}
    new_values: [22, 45]
    log_prob: {shape: [22, 45], range: [-1.5, -1.0]}
    old_log_prob: {shape: [22, 45], range: [-1.5, -1.0]}
  variants:
    ok_torch:
      op: lambda_returns.py:ok_torch
    ok_parallel_scan:
      op: lambda_returns.py:ok_parallel_scan
    ok_chunked:
      op: lambda_returns.py:ok_chunked
    ok_fused:
      op: lambda_returns.py:ok_fused
    bad_carry_lambda:
      op: lambda_returns.py:bad_carry_lambda
    bad_short_mean:
      op: lambda_returns.py:bad_short_mean
    bad_truncated_carry:
      op: lambda_returns.py:bad_truncated_carry
    bad_discount_grad:
      op: lambda_returns.py:bad_discount_grad
