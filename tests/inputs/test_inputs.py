"""The default inputs: what a subject really receives."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from support import run_one


def received(inputs, dtype="fp32", depth="standard", **keys):
    """Every call's arguments, with their strides."""
    calls = []

    def op(*tensors):
        if tensors[0].dtype != torch.float32 or dtype == "fp32":
            calls.append([tensor.detach() for tensor in tensors])
        return tensors[0].clone()

    result = run_one(
        dtype, depth=depth, op=op, reference=lambda *t: t[0].clone(), inputs=inputs, backward=False, **keys
    )
    assert result.status == "passed", result
    return calls


@pytest.mark.usefixtures("two_calls_a_sample")
def test_each_free_size_takes_every_size_while_the_others_are_seven():
    shapes = {tuple(x.shape) for (x,) in received({"x": ["B", "D"]}, values="normal")}
    sizes = (1, 2, 7, 16, 67, 130, 257, 513, 1024, 2049, 4099)
    assert shapes == {(131, 133), *((size, 7) for size in sizes), *((7, size) for size in sizes)}


@pytest.mark.usefixtures("two_calls_a_sample")
def test_limits_conditions_and_arithmetic_shape_the_sizes():
    def shapes(shape, **keys):
        return {tuple(x.shape) for (x,) in received({"x": shape}, values="normal", **keys)}

    assert shapes(["N"], sweep={"N": {"min": 10, "max": 100, "multiple_of": 8}}) == {(16,), (72,), (96,)}
    assert shapes(["2 * $N + 1", "N // 2"], sweep={"N": [4, 6]}) == {(9, 2), (13, 3)}
    assert shapes(["N"], where="N % 4 == 0") == {(size,) for size in (4, 8, 16, 68, 132, 260, 516, 1024, 2052, 4100)}
    assert all(k <= d for k, d in shapes(["k", "D"], where="k <= D"))
    assert (4099, 4099) not in shapes(["k", "D"], where="k <= D")


@pytest.mark.usefixtures("two_calls_a_sample")
def test_each_input_takes_each_layout_alone():
    calls = received({"x": [2, 3, 4, 5], "y": [6]}, values="normal")
    # Each runs twice, and a view with gaps lies behind 256 canaries.
    assert [(x.stride(), x.storage_offset() % 256, y.stride(), y.storage_offset() % 256) for x, y in calls[::2]] == [
        ((60, 20, 5, 1), 0, (1,), 0),
        ((60, 20, 1, 4), 0, (1,), 0),
        ((120, 40, 10, 2), 0, (1,), 0),
        ((60, 20, 5, 1), 1, (1,), 0),
        ((60, 1, 15, 3), 0, (1,), 0),
        ((60, 20, 5, 1), 0, (2,), 0),
        ((60, 20, 5, 1), 0, (1,), 1),
        ((0, 20, 5, 1), 0, (1,), 0),
        ((60, 20, 5, 1), 0, (0,), 0),
    ]


def test_a_sample_depends_on_its_coordinates_and_seed_alone():
    def values(**keys):
        return {len(x): x for (x,) in received({"x": ["N"]}, layouts="contiguous", values="normal", **keys)}

    standard = values()
    assert torch.equal(values(depth="quick")[130], standard[130])
    assert torch.equal(values(dtype="bf16")[130], standard[130].bfloat16())
    assert not torch.equal(values(seed=1)[130], standard[130])
    # RandomState's stream is frozen, so these hold on every machine and in every release.
    assert standard[2].tolist() == pytest.approx([1.0092967, -0.6066008])


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_range_holds_after_rounding(dtype):
    calls = received({"x": {"shape": [4099], "range": [1e-9, 0.999]}}, dtype, "full", layouts="contiguous")
    values = torch.cat([x for (x,) in calls]).double()
    assert values.min() >= 1e-9
    assert values.max() <= 0.999


def test_integers_are_uniform_equal_and_at_the_ends():
    calls = received({"x": [1], "i": {"shape": [130], "integers": [2, "V"]}}, sweep={"V": 6}, layouts="contiguous")
    seen = {frozenset(i.tolist()) for _, i in calls}
    assert {frozenset({2, 3, 4, 5}), frozenset({2, 5})} < seen
    assert any(len(values) == 1 for values in seen)


def test_an_input_may_keep_its_own_suite_and_dtype():
    calls = received({"x": [67], "w": {"shape": [67], "values": "positive", "dtype": "fp32"}}, "bf16")
    assert all(w.dtype == torch.float32 and 0 <= w.min() <= w.max() < 1 for _, w in calls)
    assert max(x.max() for x, _ in calls) > 100


def test_data_files_and_makers(tmp_path):
    np.save(tmp_path / "a.npy", np.array([0.1, 0.2]))
    save_file({"first": torch.ones(2), "second": torch.tensor([3, 4])}, tmp_path / "b.safetensors")
    inputs = {
        "a": {"file": str(tmp_path / "a.npy")},
        "b": {"file": f"{tmp_path}/b.safetensors:second"},
        "c": {"data": [[1, "$n"]]},
        "d": {"shape": ["n"], "make": lambda shape, rng, n: torch.full(shape, n / 2)},
    }
    a, b, c, d = received(inputs, "fp16", "quick", sweep={"n": 3})[0]
    assert torch.equal(a, torch.tensor([0.1, 0.2]).half())
    assert (b.tolist(), b.dtype, c.tolist(), c.dtype) == ([3, 4], torch.int64, [[1, 3]], torch.float16)
    assert (d.tolist(), d.dtype) == ([1.5] * 3, torch.float16)


def test_attention_is_shrunk_to_its_budget_and_the_sizes_are_recorded():
    largest = []

    def op(q):
        largest.append(0 if q.is_meta else len(q) * q.shape[1] ** 2)
        return F.scaled_dot_product_attention(q, q, q)

    result = run_one(depth="standard", op=op, inputs={"q": ["B", "T", 4]}, values="normal", backward=False)
    assert result.status == "passed"
    assert 2**17 < max(largest) <= 2**20
    assert (result.sizes["T"][-1], result.sizes["B"][-1]) == (513, 4099)


def test_an_expanded_input_may_be_the_usual_one():
    assert run_one(op=torch.exp, inputs={"x": [3, 4]}, layouts=["expanded", "transposed"]).status == "passed"


@pytest.mark.parametrize(
    ("keys", "depth", "length"),
    [
        ({}, "standard", 67),
        ({}, "quick", 130),
        ({"sweep": {"D": {"multiple_of": 8}}}, "standard", 72),
        ({"sweep": {"D": {"min": 100}}}, "standard", 100),
        ({"sweep": {"D": {"max": 40}, "B": {"max": 9}}}, "standard", 40),
        ({"where": "D % 4 == 0"}, "standard", 68),
    ],
)
def test_layouts_are_tried_at_a_long_size_whatever_limits_it(keys, depth, length):
    calls = received({"x": ["B", "D"]}, depth=depth, values="normal", **keys)
    assert max(x.shape[1] for (x,) in calls if not x.is_contiguous()) == length
