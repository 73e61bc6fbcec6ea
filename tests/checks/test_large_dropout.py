"""A dropout that is too large for the reference is judged by rows, under the masks that it drew for those."""

import pytest
import torch
import torch.nn.functional as F
from dropouts import FORMULAS, kernel, reference
from support import randn
from torch import nn

import harness

BF16 = torch.bfloat16
SIZES = {"B": 3000, "C": 20, "D": 130}
LIMIT = "32MiB"


def inputs_of(formula):
    shapes = [[SIZES.get(size, size) for size in shape] for shape in FORMULAS[formula][1].values()]
    shapes = [[8, 8, 64, 16]] * 3 if formula == "attention" else shapes
    return [randn(*shape, dtype=BF16, seed=seed) for seed, shape in enumerate(shapes)]


def assert_by_rows(result, status):
    assert (result.status, "rows (dimension" in " ".join(result.notes)) == (status, True), result


@pytest.mark.parametrize("source", ["torch", "seed argument", "counter"])
@pytest.mark.parametrize("formula", ["plain", "channel", "norm", "attention"])
def test_a_right_kernel_passes(formula, source):
    result = harness.check(kernel(formula, source), *inputs_of(formula), reference=reference(formula), max_memory=LIMIT)
    assert_by_rows(result, "passed")
    assert not any("not judged" in note for note in result.notes)


@pytest.mark.parametrize(
    ("formula", "source", "fault", "sentence"),
    [
        ("plain", "torch", "rate", "the mask has the wrong rate"),
        ("plain", "seed argument", "rows", "the mask is the same in every row"),
        ("norm", "seed argument", "scale", "lacks dropout's scale"),
        ("attention", "counter", "backward mask", "the backward uses another mask than the forward did"),
    ],
)
def test_a_fault_is_named(formula, source, fault, sentence):
    op = kernel(formula, source, fault)
    result = harness.check(op, *inputs_of(formula), reference=reference(formula), max_memory=LIMIT)
    assert_by_rows(result, "failed")
    assert sentence in result.reason


def test_the_inputs_may_have_strides_of_their_own():
    (x,) = inputs_of("plain")
    op = kernel("plain", "seed argument")
    assert_by_rows(harness.check(op, x.T.contiguous().T, reference=reference("plain"), max_memory=LIMIT), "passed")


def test_the_masks_that_a_module_takes_from_torch_are_cut_to_the_rows():
    block = nn.Sequential(nn.Linear(32, 64), nn.Dropout(0.2), nn.Linear(64, 32), nn.Dropout(0.1)).train()
    result = harness.check(block, randn(6000, 32), max_memory=LIMIT)
    assert_by_rows(result, "passed")
    assert any(note.startswith("mask 2 dropped") for note in result.notes)


def test_a_mask_whose_low_elements_are_kept_hides_no_link_between_rows():
    def op(x):
        return (x.float().cumsum(0) * (torch.rand(x.shape) < 0.8) / 0.8).to(x.dtype)

    result = harness.check(op, randn(3000, 130, dtype=BF16), max_memory=LIMIT)
    assert (result.status, "130 rows (dimension 1" in " ".join(result.notes)) == ("passed", True), result


def test_a_large_loss_behind_a_dropout_is_inconclusive():
    result = harness.check(lambda x: F.dropout(x.float()).square().mean(), randn(3000, 130), max_memory=LIMIT)
    assert (result.status, "cannot be compared at full size" in result.reason) == ("inconclusive", True)
