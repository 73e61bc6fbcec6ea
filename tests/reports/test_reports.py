"""`results.json`, and its views as text, Markdown and CSV."""

import csv
import io
import json
import math
import os
import re

import pytest
import torch
import torch.nn.functional as F
from markdown_it import MarkdownIt
from support import HOSTILE, ROOT, invoke, output, result, run_one, stored

import harness
from harness.reports import files, markdown, sheet, terminal
from harness.results.records import Failure
from harness.results.run import Run, read_results, results_text


def test_the_file_is_strict_json_with_the_fields_of_the_contract(tmp_path):
    case = harness.Case(name="c", op=lambda x: x / 0, reference=torch.clone, inputs={"x": [7]}, backward=False)
    (live,) = harness.run(case, dtype="bf16", device="cpu", seed=3, out=tmp_path)
    run = stored(tmp_path, ".")
    assert (run["format"], run["complete"], run["shard"]) == (1, True, None)
    assert re.fullmatch(r"20\d\d-\d\d-\d\dT\d\d:\d\d:\d\d\+00:00", run["started"])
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


def test_a_failed_write_leaves_the_old_report_whole(tmp_path, monkeypatch):
    files.write_reports(Run(results=[result()]), tmp_path)
    before = {path.name: path.read_text() for path in tmp_path.iterdir()}

    def disk_full(descriptor):
        raise OSError("no space")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="no space"):
        files.write_reports(Run(), tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == before


def test_markdown_fits_a_github_job_summary_and_says_what_it_left_out():
    checked = run_one("bf16", op=F.linear, inputs={"x": [3, "K"], "w": [4, "K"], "b": [4]})
    many = [checked.model_copy(update={"id": f"c{n}[bf16-cpu]", "case": f"c{n}"}) for n in range(5000)]
    report = markdown.render(Run(results=[*many, result("bad[fp32-cpu]", status="failed", reason="wrong")]))
    assert 2**19 < len(report.encode()) < 2**20
    assert all(part in report for part in ("FAILED bad[fp32-cpu]: wrong", "more are left out", "| c4999 |"))


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "\r=1", "\n=1"])
def test_csv_holds_no_formula(text):
    (row,) = csv.DictReader(io.StringIO(sheet.render(Run(results=[result(case=text, reason=f'{text},"\nx')]))))
    assert row["case"][0] == row["reason"][0] == "'"
    assert row["reason"].endswith(',"\nx')


def test_the_plots_summaries_count_every_element_and_show_where_it_fails():
    def stalls(x):
        return x.sum() * (0.9 if len(x) > 100 else 1)

    checked = run_one("bf16", op=stalls, reference=torch.sum, inputs={"x": ["N"]}, layouts="contiguous")
    out = output(checked, "out")
    assert (sum(out.ulps), out.ulps[0]) == (4, 2)
    assert [(length, error > allowed) for length, error, allowed in out.by_length["N"]] == [(7, False), (130, True)]
    assert list(out.by_values) == ["normal", "positive"]
    assert out.error == pytest.approx(0.1, abs=0.01)


FORMAT_1 = ROOT / "tests/stored/results_1.json"


@pytest.mark.parametrize("form", ["text", "markdown", "csv", "html", "python"])
def test_a_format_1_file_opens_in_every_view(form):
    done = invoke("report", FORMAT_1, "--format", form)
    assert (done.exit_code, "weight_norm" in done.stdout) == (0, True)


def test_a_format_1_file_opens_whole():
    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[key], value) for key, value in old.items())
        return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old

    assert holds(json.loads(results_text(read_results(FORMAT_1))), json.loads(FORMAT_1.read_text()))


def test_one_view_goes_to_a_file_and_a_keyword_gives_figures(tmp_path):
    files.write_reports(Run(results=[run_one("bf16", op=torch.exp, inputs={"x": ["N"]}), result()]), tmp_path)
    assert invoke("report", tmp_path, "--out", tmp_path / "new/x.csv").exit_code == 0
    rows = list(csv.DictReader((tmp_path / "new/x.csv").open()))
    assert [(row["case"], row["output"]) for row in rows] == [("case", "out"), ("case", "grad.x"), ("c", "")]
    assert re.search(
        r"case\[bf16-cpu\] +out +passed +0% .* perfect rounding .* 100% +0.5 ulp",
        invoke("report", tmp_path, "-k", "bf16").stdout,
    )
    for args, message in [(("-k", "nothing"), "no check of this run"), (("--format", "htm"), "did you mean 'html'")]:
        done = invoke("report", tmp_path, *args)
        assert (done.exit_code, message in done.output) == (2, True)


@pytest.mark.parametrize("command", [["report"], ["diff", FORMAT_1], ["run", "--baseline"]], ids=lambda words: words[0])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "has format 2"),
        (lambda text: text.replace('"grade": "low"', '"grade": "lower"'), "grade"),
    ],
)
def test_a_file_that_cannot_be_read_gets_a_clear_error(tmp_path, command, damage, message):
    (tmp_path / "bad.json").write_text(damage(FORMAT_1.read_text()))
    done = invoke(*command, tmp_path / "bad.json")
    assert (done.exit_code, "bad.json" in done.output, message in done.output) == (2, True, True)
