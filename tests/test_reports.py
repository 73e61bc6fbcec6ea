"""`results.json` and `report.md`."""

import math
import os

import pytest
import torch
from markdown_it import MarkdownIt
from support import output, randn, run_one, stored

import harness
from harness.reports import files, markdown, tables, terminal
from harness.results import Failure, Result, Run

HOSTILE = "a|b <script>alert(1)</script> [x](http://e.test) ![i](x) `c` *d* _e_ \\ &amp;\n# f\n```\n\x1b[31m"


def result(id="c[fp32-cpu]", **fields):
    return Result(**{"id": id, "case": "c", "dtype": "fp32", "device": "cpu", "status": "passed", **fields})


def test_the_file_is_strict_json_with_the_fields_of_the_contract(tmp_path):
    case = harness.Case(name="c", op=lambda x: x / 0, reference=torch.clone, inputs={"x": [7]}, backward=False)
    (live,) = harness.run(case, dtype="bf16", device="cpu", seed=3, out=tmp_path)
    run = stored(tmp_path, ".")
    assert (run["format"], run["complete"], run["shard"]) == (1, True, None)
    assert {"torch", "python", "devices", "cpu_capability", "threads", "flags"} < run["environment"].keys()
    assert (run["environment"]["seed"], run["environment"]["depth"]) == (3, "standard")
    (row,) = run["results"]
    assert {"id", "case", "variant", "backend", "dtype", "device", "comparison", "status", "reason"} < row.keys()
    assert {"name", "ratio", "grade", "max_ulp", "max_abs", "max_rel", "bias_ulp", "unverified"} < row["outputs"][
        0
    ].keys()
    assert row["failures"][0]["got"] in ("inf", "-inf", "nan")
    assert Run.model_validate(run).results[0].to_json() == live.to_json()
    assert (tmp_path / "report.md").read_text() == markdown.render(Run.model_validate(run))


def test_failures_come_first_and_tolerances_last():
    passed = run_one(op=torch.exp, inputs={"x": [7]})
    results = [
        passed,
        result("lost[fp32-cpu]", status="skipped", reason="requires triton"),
        *(
            result(f"c{n}[fp32-cuda]", status="skipped", kind="device", reason="device cuda is not available")
            for n in "ab"
        ),
        result("bad[fp32-cpu]", status="failed", reason="wrong"),
    ]
    report = markdown.render(Run(results=results, complete=False))
    rows = [line.split("|")[1].strip() for line in report.split("## Checks")[1].split("## ")[0].splitlines()[6:-1]]
    assert rows == ["bad[fp32-cpu]", "case[fp32-cpu]", "lost[fp32-cpu]"]
    assert "requires triton" in report
    assert "device cuda is not available: 2 checks skipped" in report
    assert "partial" in report
    assert report.rpartition("## ")[2].startswith("Tolerances")


def test_users_text_stays_text():
    known = Failure(kind="accuracy", ratio=math.inf, known=HOSTILE, link="javascript:alert(1)")
    results = [
        result(id="_c_[_v_-fp32-cpu]", status="known", reason=HOSTILE, failures=[known], notes=[HOSTILE]),
        result(status="skipped", reason=HOSTILE),
        result(status="error", reason=HOSTILE, traceback=HOSTILE),
    ]
    html = MarkdownIt("commonmark").enable("table").render(markdown.render(Run(results=results)))
    assert not any(tag in html for tag in ("<script", "<a ", "<img", "<em>", "<h1>f", "\x1b"))
    assert (
        html.count("a|b &lt;script&gt;alert(1)&lt;/script&gt; [x](http://e.test) ![i](x) `c` *d* _e_ \\ &amp;amp;") == 5
    )
    assert "<td>_c_[_v_-fp32-cpu]</td>" in html
    assert "\x1b" not in terminal.render(Run(results=results))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_printed_tolerance_is_enough_and_not_much_more(dtype):
    a, b = randn(16, 130, dtype=dtype), randn(130, 16, dtype=dtype, seed=1)
    checked = harness.check(torch.mm, a, b, backward=False)
    ((*_, rtol, atol, default_rtol, default_atol, _),) = tables.tolerance_rows([checked])
    got, want = (a @ b).double(), a.double() @ b.double()
    torch.testing.assert_close(got, want, rtol=float(rtol), atol=float(atol))
    assert not torch.allclose(got, want, rtol=float(rtol) / 2, atol=float(atol) / 2)
    assert output(checked, "out").max_abs == pytest.approx((got - want).abs().max().item())
    assert (float(default_rtol), float(default_atol)) == torch.testing._comparison.default_tolerances(dtype)


def test_a_failed_write_leaves_the_old_report_whole(tmp_path, monkeypatch):
    files.write_reports(Run(results=[result()]), tmp_path)
    before = {path.name: path.read_text() for path in tmp_path.iterdir()}

    def disk_full(descriptor):
        raise OSError("no space")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="no space"):
        files.write_reports(Run(), tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == before


def test_an_output_that_cancels_needs_atol_and_not_a_huge_rtol():
    cancelled = output(harness.check(lambda v: v * (3 / v.abs()), randn(130)), "grad.v")
    assert cancelled.rtol == 0
    assert 0 < cancelled.atol < 1e-3
