"""`harness.check` gives the subject its inputs as they lie in the caller's memory."""

import pytest
import torch
from support import faults, randn

import harness

VIEWS = {
    "strided": lambda: randn(6, 16)[:, ::2],
    "sliced rows": lambda: randn(6, 16)[:, :8],
    "offset": lambda: randn(49)[1:].view(6, 8),
}


def before(x, distance):
    """The element that lies so far in front of the first."""
    return x.detach().as_strided((1,), (1,), x.storage_offset() - distance)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("distance", [1, 32])
def test_a_write_in_front_of_a_view_hits_a_canary(view, distance):
    def op(x):
        before(x, distance).data.zero_()
        return x * 2

    assert faults(harness.check(op, VIEWS[view](), reference=lambda x: 2 * x)) == {("x", "overwrite")}
    assert harness.check(lambda x: x * 2, VIEWS[view](), reference=lambda x: 2 * x).status == "passed"


def test_inputs_that_share_memory_still_do():
    seen = []

    def op(q, k, v):
        seen.append([(t.data_ptr() - q.data_ptr()) // t.itemsize for t in (k, v)])
        return q * k + v

    result = harness.check(op, *randn(5, 24).chunk(3, -1), reference=lambda q, k, v: q * k + v)
    assert result.status == "passed"
    assert [output.name for output in result.outputs] == ["out", "grad.q", "grad.k", "grad.v"]
    assert seen == [[8, 16]] * len(seen) != []


def test_a_kernel_that_is_wrong_only_in_place_fails_in_place():
    def careless(x, out):
        out.copy_(x * 2)
        out.add_(x)

    def careful(x, out):
        out.copy_(x * 2 + x)

    x = randn(33)
    keys = {"reference": lambda x, out: 3 * x, "mutates": "out", "backward": False}
    assert harness.check(careless, x, torch.zeros(33), **keys).status == "passed"
    assert harness.check(careful, x, x, **keys).status == "passed"
    result = harness.check(careless, x, x, **keys)
    assert faults(result) == {("out", "accuracy")}
    assert "x and out share memory" in str(result)


def test_a_write_to_one_part_of_a_buffer_does_not_excuse_a_write_to_another():
    def op(a, b, spill):
        a.mul_(2)
        b.data[:spill] = 0
        return b + 1

    keys = {"reference": lambda a, b, spill: (a.mul_(2), b + 1)[1], "mutates": "a"}
    assert harness.check(op, *randn(64).chunk(2), 0, **keys).status == "passed"
    assert ("b", "mutation") in faults(harness.check(op, *randn(64).chunk(2), 1, **keys))


def test_one_tensor_may_be_passed_twice():
    x = randn(7, 7)
    assert harness.check(lambda a, b: a @ b, x, x.T).status == "passed"
    assert harness.check(lambda a, b: a * b, x.bfloat16(), x.bfloat16(), backend="autocast").status == "passed"


def test_a_keyword_may_have_the_name_that_a_positional_input_would_get():
    def op(*tensors, input):
        return tensors[0] - input

    result = harness.check(op, randn(7), args={"input": randn(7, seed=1)})
    assert (result.status, len(result.outputs)) == ("passed", 3)


def test_an_instruction_set_is_refused_where_it_would_be_ignored():
    with pytest.raises(harness.CaseError, match="cpu:avx2 needs a process of its own"):
        harness.check_optimizer(torch.optim.SGD, device="cpu:avx2")
    with pytest.raises(harness.CaseError, match="without an instruction set"):
        harness.scan(torch.nn.Linear(3, 3), randn(3), device="cpu:avx2")
