"""Builds the layers of torchao.yaml, as torchao's own manual does."""

import torch
from torchao import quantization
from torchao.quantization.granularity import PerGroup

CONFIGS = {
    "int8": quantization.Int8WeightOnlyConfig(),
    "int8_groups": quantization.Int8WeightOnlyConfig(granularity=PerGroup(32)),
    "int4_groups": quantization.IntxWeightOnlyConfig(torch.int4, PerGroup(32)),
    "fp8": quantization.Float8WeightOnlyConfig(),
    "int8_by_int8": quantization.Int8DynamicActivationInt8WeightConfig(),
    "int8_by_int4": quantization.Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)),
}


def linear(config, in_features, out_features, dtype):
    layer = torch.nn.Linear(in_features, out_features, dtype=dtype)
    quantization.quantize_(layer, CONFIGS[config])
    return layer
