"""Tensors inside nested containers."""

from collections import namedtuple

import torch

from harness.numerics import trees

Pair = namedtuple("Pair", "first second")
A, B = torch.ones(1), torch.zeros(2)
NESTED = {"pair": Pair(A, None), 3: [("text", B)]}


def test_tensors_are_found_in_order_and_mapped_in_place_of_themselves():
    assert [id(tensor) for tensor in trees.tensors_in(NESTED)] == [id(A), id(B)]
    assert trees.map_tensors(len, NESTED) == {"pair": Pair(1, None), 3: [("text", 2)]}


def test_other_leaves_can_be_nested_in_the_same_shape():
    leaves, nest = trees.flattened(NESTED)
    assert nest(range(len(leaves))) == {"pair": Pair(0, 1), 3: [(2, 3)]}
