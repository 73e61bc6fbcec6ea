"""The tolerance table."""

import pytest
import torch
import torch.nn.functional as F
from support import DTYPES, HOSTILE, output, randn, run_one

import harness
from harness.reports import tolerances
from harness.results.run import Run

OPS = {
    "softmax": (lambda x: x.softmax(-1), {"x": [7, "D"]}),
    "gelu": (F.gelu, {"x": ["D"]}),
    "linear": (F.linear, {"x": [7, "D"], "w": [5, "D"], "b": [5]}),
    "rms_norm": (lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), {"x": [7, "D"], "w": ["D"]}),
    "layer_norm": (lambda x, w: F.layer_norm(x, w.shape, w), {"x": [3, "D"], "w": ["D"]}),
    "sum": (lambda x: x.sum(-1), {"x": [7, "D"]}),
}


def pasted(*results):
    names = {}
    exec(tolerances.python(Run(results=list(results))), names)
    return names["TOLERANCES"]


def outputs_of(op, inputs, upstream):
    leaves = {name: tensor.requires_grad_() for name, tensor in inputs.items()}
    out = op(*leaves.values())
    grads = torch.autograd.grad(out, list(leaves.values()), upstream(out.shape).to(out.dtype))
    return {"out": out.detach(), **{f"grad.{name}": grad for name, grad in zip(leaves, grads, strict=True)}}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OPS)
def test_the_pasted_pair_passes_on_fresh_seeds_and_refuses_a_wrong_answer(name, dtype):
    op, shapes = OPS[name]
    checked = run_one(dtype, op=op, inputs=shapes)
    assert checked.typical == "normal and positive values; D 7 to 130"
    pairs = pasted(checked)
    for seed in range(40):
        generator, length = torch.Generator().manual_seed(seed), (7, 33, 100, 130)[seed // 2 % 4]

        def draw(shape, seed=seed, generator=generator):
            return (torch.rand if seed % 2 else torch.randn)(shape, generator=generator).to(DTYPES[dtype])

        inputs = {key: draw([length if size == "D" else size for size in shape]) for key, shape in shapes.items()}
        upstream = draw(op(*inputs.values()).shape)
        wide = {key: tensor.double() for key, tensor in inputs.items()}
        got, want = (outputs_of(op, tensors, lambda _, upstream=upstream: upstream) for tensors in (inputs, wide))
        for key in got:
            if (pair := pairs.get(("case", dtype, "cpu", key))) is None:
                assert (dtype, key[:4]) == ("bf16", "grad")
                continue
            assert not torch.allclose(torch.zeros_like(want[key]), want[key], **pair)
            torch.testing.assert_close(got[key].double(), want[key], **pair)
            torch.testing.assert_close(got[key], want[key].to(got[key].dtype), **pair)
        assert not torch.allclose(want["out"] * 1.03, want["out"], **pairs["case", dtype, "cpu", "out"])


@pytest.mark.parametrize("dtype", DTYPES.values())
def test_the_needed_pair_is_enough_and_not_much_more(dtype):
    a, b = randn(16, 130, dtype=dtype), randn(130, 16, dtype=dtype, seed=1)
    checked = harness.check(torch.mm, a, b, backward=False)
    (row,) = tolerances.csv_rows([checked])
    rtol, atol, allowed_rtol, _, *defaults = map(float, row[4:10])
    got, want = (a @ b).double(), a.double() @ b.double()
    torch.testing.assert_close(got, want, rtol=rtol, atol=atol)
    assert not torch.allclose(got, want, rtol=rtol / 2, atol=atol / 2)
    assert rtol < allowed_rtol
    assert tuple(defaults) == torch.testing._comparison.default_tolerances(dtype)


def test_the_table_gives_its_answer_first_and_never_calls_more_than_that_needed():
    checks = [run_one(dtype, op=F.gelu, inputs={"x": ["N"]}, layouts="contiguous") for dtype in ("bf16", "fp32")]
    rows = [dict(zip(tolerances.COLUMNS, row, strict=True)) for row in tolerances.rows(checks)]
    assert tolerances.COLUMNS[3:6] == ["output", "rtol to use", "atol to use"]
    assert {bool(row["this run needed"]) for row in rows} == {True, False}
    for row in filter(lambda row: row["this run needed"], rows):
        rtol, atol = map(float, row["this run needed"].split(", "))
        assert rtol <= float(row["rtol to use"]) and atol <= float(row["atol to use"])


def test_an_output_that_cancels_needs_atol_and_not_a_huge_rtol():
    cancelled = output(harness.check(lambda v: v * (3 / v.abs()), randn(130)), "grad.v")
    assert cancelled.rtol == 0
    assert 0 < cancelled.atol < 1e-3


def test_moving_data_needs_no_tolerance():
    assert pasted(run_one("bf16", op=torch.t, inputs={"x": [3, "N"]}))["case", "bf16", "cpu", "out"] == {
        "rtol": 0,
        "atol": 0,
    }


def test_no_pair_is_offered_for_an_output_that_is_wrong():
    checked = run_one(op=lambda x: x + 0.01, reference=lambda x: x + 0, inputs={"x": ["N"]})
    assert list(pasted(checked)) == [("case", "fp32", "cpu", "grad.x")]
    assert "'out') is left out: it is outside its tolerance" in tolerances.python(Run(results=[checked]))


def test_no_pair_is_offered_for_an_output_that_is_wrong_on_other_inputs():
    keys = {"inputs": {"x": [130]}, "values": ["normal", "large"], "backward": False}
    checked = run_one(op=lambda x: x.clamp(max=50), reference=lambda x: x + 0, **keys)
    assert (checked.status, checked.outputs[0].typical_fails, pasted(checked)) == ("failed", False, {})


def test_a_reference_of_zeros_has_no_point_in_the_plots():
    keys = {"inputs": {"x": [3, "N"]}, "args": {"dim": -1}, "values": ["normal"]}
    out, gradient = run_one(op=torch.softmax, depth="standard", **keys).outputs
    assert [output.by_length["N"][0][0] for output in (out, gradient)] == [1, 2]


def test_users_text_is_never_code():
    checked = run_one(op=torch.exp, inputs={"x": [7]}, backward=False)
    text = f"{HOSTILE}'\"\r1 / 0\n1 / 0"
    renamed = checked.model_copy(update={"id": text, "case": text, "typical": text})
    assert list(pasted(renamed)) == [(text, "fp32", "cpu", "out")]
