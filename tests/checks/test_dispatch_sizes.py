"""Faults that only one band of sizes has, or only two long sizes together."""

import itertools

import pytest
import torch
from support import run_one

import harness
from harness.inputs.protocol import latest_protocol
from harness.inputs.schedule import Schedule
from harness.inputs.work import Work
from harness.plan.planning import plan
from harness.spec import grid
from harness.spec.option_text import parse_options

LEAN = {"values": "normal", "layouts": "contiguous", "backward": False, "depth": "standard"}


def places(depth, work=None, **keys):
    case = harness.Case(name="c", op=torch.neg, **keys)
    (check,) = plan(case, parse_options(dtype="fp32", device="cpu", depth=depth))
    protocol = latest_protocol(depth, (), 2**32).model_copy(update={"sizes": (7, 130)})

    def elements(point):
        return Work(work(**point.names) if work else max(grid.input_elements(case, point.names)))

    return [sample.where for sample in Schedule(check, protocol, lambda names: None, elements).samples()]


def misses_the_head_of_odd_rows(x):
    total = x.sum(-1)
    if 512 < x.shape[1] < 1024 and x.shape[1] % 2:
        total[1::2] -= x[1::2, 0]
    return total


def mixes_up_inner_tiles(x):
    out = -x
    out[128:, 128:] = out[: max(len(x) - 128, 0), : max(x.shape[1] - 128, 0)].clone()
    return out


@pytest.mark.parametrize(
    ("faulty", "right", "pattern"),
    [
        (misses_the_head_of_odd_rows, lambda x: x.sum(-1), "fails only where D is 513"),
        (mixes_up_inner_tiles, torch.neg, "fails only where B is 131 and D is 133"),
    ],
)
def test_a_fault_of_one_band_or_of_two_long_sizes_is_found(faulty, right, pattern):
    keys = {"reference": right, "inputs": {"x": ["B", "D"]}, **LEAN}
    result = run_one(op=faulty, **keys)
    assert (result.status, result.kind) == ("failed", "accuracy")
    assert result.failures[0].pattern.partition(";")[0] == pattern
    assert run_one(op=right, **keys).status == "passed"


def test_full_depth_has_both_sides_of_each_power_of_two_with_several_rows_and_every_layout():
    found = places("full", inputs={"x": [3, "D"]}, values=["normal", "large"], layouts=["contiguous", "shifted"])
    for power in (2**bits for bits in range(3, 14)):
        near = [where for where in found if abs(where.sizes["D"] - power) <= 1]
        assert {where.sizes["D"] for where in near} == {power - 1, power, power + 1}
        assert {where.values for where in near} == {"normal", "large"}
        assert {where.layout for where in near} == {"contiguous", "shifted"}


def test_every_pair_is_covered_where_all_sizes_together_are_too_large():
    found = places("standard", lambda A, B, C: A * B * C, inputs={"x": ["A", "B"], "y": ["C"]}, values="normal")
    for pair in itertools.combinations("ABC", 2):
        assert any(all(where.sizes[name] > 128 for name in pair) for where in found)
    assert not any(min(where.sizes.values()) > 128 for where in found)
    together = places("standard", inputs={"x": ["A", "B"], "y": ["C"]}, values="normal")
    assert [where.sizes for where in together if where.sizes["A"] == 131] == [{"A": 131, "B": 133, "C": 135}]


def test_limits_and_conditions_hold_at_the_further_sizes():
    sweep = {"A": {"multiple_of": 8, "max": 600}}
    found = places("standard", inputs={"x": ["A", "B"]}, sweep=sweep, where="A <= B", values="normal")
    sizes = {(where.sizes["A"], where.sizes["B"]) for where in found}
    assert all(a % 8 == 0 and a <= min(b, 600) for a, b in sizes)
    assert {(264, 512), (136, 136), (8, 2049)} <= sizes


@pytest.mark.parametrize(
    ("keys", "at_length"), [({}, {"normal", "positive"}), ({"values": ["normal", "large"]}, {"normal", "large"})]
)
def test_a_reference_that_loops_gets_fewer_suites_at_a_long_size(keys, at_length):
    case = harness.Case(name="c", op=torch.neg, inputs={"x": ["T"]}, **keys)
    (check,) = plan(case, parse_options(dtype="fp32", device="cpu"))
    protocol = latest_protocol("standard", (), 2**32)

    def suites(protocol, length):
        schedule = Schedule(check, protocol, lambda names: None, lambda point: Work(1, steps=8 * point.names["T"]))
        return {sample.where.values for sample in schedule.samples() if sample.names["T"] == length}

    assert suites(protocol, 4099) == at_length
    assert "large" in suites(protocol, 130)
    stored_without_the_limit = type(protocol)(**protocol.model_dump(exclude={"max_steps"}))
    assert "large" in suites(stored_without_the_limit, 4099)
