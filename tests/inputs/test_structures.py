"""Inputs that hold a structure: each draw is valid, and the edge cases find the faults that they are for."""

from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import run_one

import harness
from harness.inputs import draw
from harness.spec.parts import Input

LEAN = {"values": "normal", "layouts": "contiguous"}


def drawn(shape, holds, dtype=torch.float16):
    spec = Input(shape=shape, holds=holds)
    return dict(draw.structured(spec, {}, dtype, np.random.RandomState(0)))


@pytest.mark.parametrize(
    ("parts", "total", "least", "most"), [(1, 5, 0, 5), (4, 0, 0, 0), (4, 2, 0, 2), (5, 200, 0, 200), (5, 70, 2, 17)]
)
def test_sequences_and_counts_add_up_within_their_limits(parts, total, least, most):
    limits = {"min": least, "max": most}
    offsets = list(drawn([parts + 1], {"cu_seqlens": total, **limits}).values())
    assert all(one[0] == 0 and one.dtype == torch.int32 for one in offsets)
    counts = [row for one in drawn([2, parts], {"counts": total, **limits}).values() for row in one]
    for lengths in [*(one.diff() for one in offsets), *counts]:
        assert lengths.sum() == total
        assert least <= lengths.min() <= lengths.max() <= most


def test_the_edge_cases_are_what_they_are_called():
    offsets = drawn([5], {"cu_seqlens": 40})
    assert offsets[""].diff().min() > 0
    assert offsets["an empty first sequence"][1] == 0
    assert offsets["an empty last sequence"][-2] == 40
    assert offsets["sequences of one token but for the first"].diff().tolist() == [37, 1, 1, 1]
    assert drawn([4, 9], "mask")["empty rows"].any(1).tolist() == [False, True, True, False]
    assert drawn([4, 9], {"mask": "hide"})["every row empty"].all()
    assert drawn([4, 9], {"mask": "additive"})["every row empty"].isneginf().all()
    assert all(mask.sum(1).min() >= 2 for mask in drawn([4, 9], {"mask": "keep", "min": 2}).values())
    assert drawn([3], {"lengths": 9, "min": 0})["every length at 0"].tolist() == [0, 0, 0]
    assert all(1 <= lengths.min() <= lengths.max() <= 40 for lengths in drawn([6], {"lengths": 40}).values())
    assert all(len(table.unique()) == 6 and table.max() < 7 for table in drawn([2, 3], {"block_table": 7}).values())
    assert all(one.sort().values.tolist() == [0, 1, 2, 3] for one in drawn([4], "permutation").values())
    assert all(one.any() for one in drawn([9], {"targets": 2, "ignore_index": 0}).values())
    assert drawn([9], {"targets": 5, "min": 0})["every target ignored"].tolist() == [-100] * 9
    assert drawn([3, 9], "probabilities")["one class that takes all"].max(1).values.tolist() == [1, 1, 1]
    for rows in drawn([3, 5000], {"probabilities": "positive"}).values():
        assert rows.min() > 0
        assert (rows.double().sum(1) - 1).abs().max() < 2e-3


def sums(x, cu_seqlens):
    return torch.stack([x[start:stop].sum(0) for start, stop in pairwise(cu_seqlens.tolist())])


def sums_that_load_one_token_anyway(x, cu_seqlens):
    return torch.stack([x[start : max(stop, start + 1)].sum(0) for start, stop in pairwise(cu_seqlens.tolist())])


def masked_mean(x, mask):
    return (x * mask).sum(-1) / mask.sum(-1).clamp(min=1)


def loss_with_a_mean_of_chunks(logits, target):
    chunks = [F.cross_entropy(*pair, reduction="none") for pair in zip(logits.chunk(2), target.chunk(2), strict=True)]
    counts = [(part != -100).sum() for part in target.chunk(2)]
    return sum(chunk.sum() / count * count for chunk, count in zip(chunks, counts, strict=True)) / sum(counts)


@pytest.mark.parametrize(
    ("faulty", "right", "inputs", "edge"),
    [
        (
            sums_that_load_one_token_anyway,
            sums,
            {"x": [20, 3], "cu": {"shape": [5], "holds": {"cu_seqlens": 20}}},
            "empty",
        ),
        (
            lambda x, mask: (x * mask).sum(-1) / mask.sum(-1),
            masked_mean,
            {"x": [5, 20], "mask": {"shape": [5, 20], "holds": "mask"}},
            "mask with empty rows",
        ),
        (
            loss_with_a_mean_of_chunks,
            F.cross_entropy,
            {"logits": [20, 5], "target": {"shape": [20], "holds": {"targets": 5}}},
            "target with the first half ignored",
        ),
    ],
)
def test_a_fault_that_only_an_edge_case_shows_is_found(faulty, right, inputs, edge):
    result = run_one(op=faulty, reference=right, inputs=inputs, backward=False, **LEAN)
    assert result.status == "failed"
    assert edge in result.failures[0].sample["edge"]
    assert result.failures[0].pattern.startswith(("fails only in edge cases", "fails only for"))
    assert any("not meant for this edge case" in note for note in result.notes)
    assert run_one(op=right, inputs=inputs, **LEAN).status == "passed"


def test_free_sizes_move_until_the_structure_fits():
    inputs = {"pool": ["N", 2], "table": {"shape": ["B", 3], "holds": {"block_table": "N"}}}
    result = run_one(op=lambda pool, table: pool[table], inputs=inputs, backward=False, **LEAN)
    assert result.status == "passed"
    assert {21, 512} <= set(result.sizes["N"])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"holds": "cu_seqlen"}, "did you mean 'cu_seqlens'"),
        ({"holds": "lengths"}, r"give the longest too, as in holds: \{lengths: N\}"),
        ({"holds": {"count": 3}}, "did you mean 'counts'"),
        ({"holds": {"counts": 3, "lengths": 3}}, "give one of"),
        ({"holds": {"counts": 3, "ignore_index": 0}}, "counts takes no ignore_index"),
        ({"holds": "mask", "integers": [0, 2]}, "holds and integers exclude each other"),
        ({"holds": "probabilities", "dtype": "int32"}, "int32 cannot hold these floats"),
        ({"holds": {"block_table": 3}}, "what x holds does not fit its shape"),
    ],
)
def test_a_mistake_is_named(spec, message):
    with pytest.raises(harness.CaseError, match=message):
        run_one(op=torch.neg, inputs={"x": {"shape": [4], **spec}})


def test_a_dtype_that_is_too_narrow_is_an_error():
    result = run_one(op=torch.neg, inputs={"x": {"shape": [40], "dtype": "uint8", "holds": {"targets": 3}}})
    assert result.status == "error"
    assert "uint8 cannot hold targets from -100 to 2" in result.reason
