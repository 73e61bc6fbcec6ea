import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        return self.norm(self.linear(x.relu())) + x.softmax(-1)


def get_inputs():
    torch.manual_seed(0)
    return [torch.rand(8, 24)]


def get_init_inputs():
    return [24]
