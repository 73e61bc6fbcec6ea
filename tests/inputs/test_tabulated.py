"""The upstream gradients of `harness.check` are as good as random ones, and the same on every device."""

import pytest
import torch
from accelerator import DEVICE, simulated, traffic

from harness.inputs.tabulated import tabulated

CPU = torch.device("cpu")
DTYPES = [torch.float8_e4m3fn, torch.bfloat16, torch.float16, torch.float32, torch.float64]


@pytest.mark.parametrize(("suite", "mean", "variance"), [("normal", 0, 1), ("positive", 1 / 2, 1 / 12)])
@pytest.mark.parametrize("shape", [(300, 1024), (64, 4093), (3000,)])
def test_they_have_the_suites_distribution_in_every_direction(suite, mean, variance, shape):
    scores = (tabulated(suite, shape, torch.float64, [1], CPU) - mean) / variance**0.5
    assert abs(scores.square().mean() - 1) < 0.1
    assert abs(scores.sum()) < 4 * scores.numel() ** 0.5
    for dim in range(scores.dim() if scores.dim() > 1 else 0):
        assert 0.5 < scores.sum(dim).square().mean() / shape[dim] < 1.5


def test_wide_values_seldom_repeat_and_use_all_their_bits():
    assert len(tabulated("normal", (2**18,), torch.float32, [1], CPU).unique()) > 0.98 * 2**18
    values = tabulated("positive", (1000,), torch.float64, [1], CPU)
    assert (values != values.float()).all()


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 2000)])
def test_they_depend_on_the_seed_alone(shape):
    before = torch.get_rng_state()
    first, again, other = (tabulated("normal", shape, torch.float32, [seed], CPU) for seed in (1, 1, 2))
    assert first.shape == shape
    assert torch.equal(first, again)
    assert not (first == other).any()
    assert torch.equal(torch.get_rng_state(), before)


@simulated
def test_a_device_makes_the_same_ones_itself():
    for dtype in DTYPES:
        with traffic() as moved:
            values = tabulated("normal", (512, 1024), dtype, [1], torch.device(DEVICE))
        assert torch.equal(values.cpu().double(), tabulated("normal", (512, 1024), dtype, [1], CPU).double())
        assert sum(moved.to_device) < values.numel() / 4
