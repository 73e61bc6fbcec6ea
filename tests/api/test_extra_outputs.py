"""A subject may return more than its reference does."""

import pytest
from support import faults, randn, run_all

import harness


def softmax(x):
    return x.softmax(-1)


@pytest.mark.parametrize(
    ("pack", "keys", "name", "extra"),
    [
        (lambda out, lse: (out, lse), {}, "out.0", "out.1"),
        (lambda out, lse: (out, None, lse[:, None]), {"outputs": {"out.2": {"grad": False}}}, "out.0", "out.2"),
        (lambda out, lse: (out, lse), {"outputs": ["probs", "lse"]}, "probs", "lse"),
        (lambda out, lse: {"probs": out, "lse": lse}, {}, "probs", "lse"),
        (lambda out, lse: {"lse": lse, "out": out}, {}, "out", "lse"),
    ],
)
def test_the_shared_result_is_judged_and_the_other_is_named(pack, keys, name, extra):
    def check(gain):
        return harness.check(
            lambda x: pack(softmax(x) * gain, x.logsumexp(-1)), randn(4, 33), reference=softmax, **keys
        )

    right = check(1)
    assert (right.status, right.samples) == ("passed", 2)
    assert [output.name for output in right.outputs] == [name, "grad.x"]
    assert right.notes == [f"the reference does not return {extra}, so that was not judged"]
    assert faults(check(1.001)) == {(name, "accuracy"), ("grad.x", "accuracy")}


def test_a_piece_too_many_and_a_missing_result_still_fail():
    def halves(x):
        return x.chunk(2)

    x = randn(4, 33)
    assert harness.check(lambda x: (*halves(x), x.sum()), x, reference=halves).status == "passed"
    assert faults(harness.check(lambda x: (*halves(x), x[4:]), x, reference=halves)) == {("out.2", "shape")}
    assert harness.check(lambda x: (*halves(x), x[4:]), x, reference=halves, outputs=["a", "b", "c"]).status == "passed"
    assert faults(harness.check(lambda x: (x[:2], None), x, reference=halves)) == {("out.1", "shape")}


def test_a_sample_that_is_judged_by_rows_may_have_extras():
    def check(gain):
        keys = {"reference": softmax, "max_memory": "8MiB", "backward": False}
        return harness.check(lambda x: (softmax(x) * gain, x.logsumexp(-1)), randn(1024, 64), **keys)

    assert (check(1).status, faults(check(1.001))) == ("passed", {("out.0", "accuracy")})


def test_variants_may_differ_in_their_extras():
    ops = {
        "padded": lambda x: (softmax(x), None),
        "lse": lambda x: (softmax(x), x.logsumexp(-1)),
        "plain": softmax,
        "wrong": lambda x: (softmax(x * 1.01), x.logsumexp(-1)),
    }
    variants = {name: {"op": op} for name, op in ops.items()}
    results = run_all(reference=softmax, variants=variants, inputs={"x": [4, 33]})
    assert [result.status for result in results] == ["passed", "passed", "passed", "failed"]
