"""Faults that hide in the rounding of ordinary values, and the inputs that show them."""

import pytest
import torch
import torch.nn.functional as F
from support import faults, run_one


def pooled(weights, values):
    return weights @ values


def test_a_dropped_token_shows_on_sparse_values():
    def drops_last(weights, values):
        return weights[:, :-1] @ values[:-1]

    keys = {"reference": pooled, "inputs": {"weights": [2, 4099], "values": [4099, 2]}, "layouts": "contiguous"}
    keys |= {"intermediates": "low", "backward": False}
    assert run_one("bf16", op=drops_last, values="positive", **keys).status == "passed"
    assert faults(run_one("bf16", op=drops_last, values="sparse", **keys)) == {("out", "accuracy")}
    assert run_one("bf16", op=pooled, values="sparse", **keys).status == "passed"


def online_logsumexp(rescales_last):
    def kernel(x):
        tiles = x.float().split(64, -1)
        top, total = tiles[0].amax(-1, keepdim=True), 0.0
        for tile in tiles:
            new_top = torch.maximum(top, tile.amax(-1, keepdim=True))
            is_skipped = tile.shape[-1] < 64 and not rescales_last
            total = total * (1.0 if is_skipped else (top - new_top).exp()) + (tile - new_top).exp().sum(
                -1, keepdim=True
            )
            top = new_top
        return (top + total.log()).to(x.dtype)

    return kernel


def test_a_missed_rescale_in_the_last_tile_shows_on_spiked_values():
    keys = {"reference": lambda x: x.logsumexp(-1, keepdim=True), "inputs": {"x": [3, 4097]}, "backward": False}
    keys |= {"layouts": "contiguous"}
    assert run_one("bf16", op=online_logsumexp(False), values="normal", **keys).status == "passed"
    assert faults(run_one("bf16", op=online_logsumexp(False), values="spiked", **keys)) == {("out", "accuracy")}
    assert run_one("bf16", op=online_logsumexp(True), values="spiked", **keys).status == "passed"


def test_exact_values_give_an_exact_product():
    result = run_one("bf16", op=pooled, inputs={"weights": [9, 30], "values": [30, 9]}, values="exact")
    assert (result.status, {output.max_abs for output in result.outputs}) == ("passed", {0.0})


def test_they_run_by_default_at_one_length_of_each_size():
    seen = set()

    def op(x):
        if x.numel() > 50 and torch.equal(x, x.round()) and x.abs().max() == 2:
            seen.add(tuple(x.shape))
        return -x

    run_one(depth="standard", op=op, reference=torch.neg, inputs={"x": ["B", "D"]}, backward=False)
    assert seen == {(130, 7), (7, 130)}


def rms_norm_with(accumulator, rows_in_a_tile):
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return F.rms_norm(x.float(), weight.shape, weight.float(), 1e-5).to(x.dtype)

        @staticmethod
        def backward(ctx, upstream):
            x, weight, upstream = (tensor.float() for tensor in (*ctx.saved_tensors, upstream))
            scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5)
            normed, scaled = x * scale, upstream * weight
            total = torch.zeros_like(weight, dtype=accumulator)
            for tile in (upstream * normed).split(rows_in_a_tile):
                total += tile.sum(0).to(accumulator)
            return scale * (scaled - normed * (scaled * normed).mean(-1, keepdim=True)), total

    return Norm.apply


@pytest.mark.parametrize("dtype, narrow", [("fp16", torch.float16), ("bf16", torch.bfloat16)])
@pytest.mark.parametrize("rows_in_a_tile", [4, 64])
def test_a_narrow_accumulator_in_a_weight_gradient_shows_at_standard_depth(dtype, narrow, rows_in_a_tile):
    keys = {"reference": lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-5), "layouts": "contiguous"}
    keys |= {"inputs": {"x": ["B", 32], "weight": [32]}, "depth": "standard"}
    assert faults(run_one(dtype, op=rms_norm_with(narrow, rows_in_a_tile), **keys)) == {("grad.weight", "accuracy")}
    assert run_one(dtype, op=rms_norm_with(torch.float32, rows_in_a_tile), **keys).status == "passed"
