"""A run that is spread over shards, or over workers with checkouts of their own."""

import json
import shutil

import pytest
from support import cli, invoke, made_once, pytest_in, statuses, stored, write

CASES = """
    good: {op: torch.abs, inputs: {x: [N]}}
    bad: {op: torch.sin, reference: torch.tanh, inputs: {x: [N]}, dtypes: fp32}
    partly: {op: torch.Tensor.half, reference: torch.clone, inputs: {x: [N]}, known: [{reason: it returns fp16}]}
    outdated: {op: torch.abs, inputs: {x: [N]}, dtypes: fp32, known: [{reason: mended since}]}
"""
SETTINGS = "[pytest]\nharness_cases = cases\naddopts = --harness-depth=quick"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    def make(folder):
        write(folder, {"cases/c.yaml": CASES})
        for name in ("whole", "1", "2", "3"):
            options = ["-n", "2" if name == "2" else "0"]
            if name != "whole":
                options += ["--shard", f"{name}/3"]
            cli(folder, "run", "--strict", "--out", name, *options)

    return made_once(tmp_path_factory, "shards", make)


@pytest.fixture
def project(original, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "project"))
    return tmp_path / "project"


def test_shards_split_the_checks_evenly_and_as_list_says(project):
    parts = [list(statuses(project, name)) for name in "123"]
    assert sorted(name for part in parts for name in part) == sorted(statuses(project, "whole"))
    assert sorted(sum(name.endswith(("16-cpu]", "32-cpu]")) for name in part) for part in parts) == [2, 3, 3]
    assert invoke("list", "--shard", "2/3").output.split() == parts[1]
    assert [stored(project, "2")["shard"][key] for key in ("index", "count")] == [2, 3]


def test_merged_shards_equal_the_whole_run(project):
    assert not any(result["kind"] == "stale" for name in "123" for result in stored(project, name)["results"])
    done = invoke("report", "3", "1/results.json", "2")
    assert (done.exit_code, "stale known entry 1" in done.output) == (1, True)
    assert (project / "reports/latest/report.md").read_text() == (project / "whole/report.md").read_text()
    assert (project / "reports/latest/failures/bad-fp32-cpu/repro.py").is_file()
    assert (stored(project)["complete"], stored(project)["shard"]) == (True, None)


def test_a_missing_shard_is_named(project):
    done = invoke("report", "1", "3", "--out", "merged")
    assert (done.exit_code, "shard 2/3 is missing" in done.output) == (3, True)
    assert (stored(project, "merged")["complete"], stored(project, "merged")["missing_shards"]) == (False, ["2/3"])
    assert "shard 2/3 is missing" in (project / "merged/report.md").read_text()
    assert "shards 1/3, 3/3 are missing" in invoke("report", "2").output


def changed(folder, name, change):
    run = stored(folder, name)
    change(run)
    (folder / "odd.json").write_text(json.dumps(run))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda run: run["environment"].update(seed=1), "another --seed than 1/results.json"),
        (lambda run: run["shard"].update(count=4), "it is shard 2/4, and 1/results.json is shard 1/3"),
        (lambda run: run["shard"].update(index=1), "it is shard 1/3, and so is 1/results.json"),
        (lambda run: run["shard"].update(plan="other"), "a shard of other cases, code or options"),
        (lambda run: run.update(shard=None), "it is no shard"),
        (lambda run: run.update(format=9), "has format 9"),
        (lambda run: run.pop("results"), "it has no results"),
        (lambda run: run["results"][0].update(status="fine"), "odd.json: results[0].status"),
    ],
)
def test_parts_that_do_not_fit_are_refused(project, change, message):
    changed(project, "2", change)
    done = invoke("report", "1", "odd.json")
    assert (done.exit_code, message in done.output) == (2, True), done.output


def test_runs_of_other_checks_merge_and_no_part_is_overwritten(project):
    def only_on_cuda(run):
        run["results"] = [{**result, "status": "passed"} for result in run["results"] if result["device"] == "cuda"]
        run["environment"]["torch"] = "2.11.0"

    changed(project, "whole", only_on_cuda)
    assert invoke("report", "whole", "odd.json").exit_code == 0
    assert "skipped" not in statuses(project).values()
    assert stored(project)["environment"]["torch"].startswith("2.11.0; ")
    assert "was also run in" in invoke("report", "whole", "reports/latest", "--out", "twice").output
    assert "would replace the part" in invoke("report", "1", "2", "--out", "1").output


@pytest.mark.parametrize("shard", ["0/2", "3/2", "1", "a/b"])
def test_a_bad_shard_is_refused(project, shard):
    done = invoke("run", "--shard", shard)
    assert (done.exit_code, "--shard: expected i/n" in done.output) == (2, True)


def test_an_empty_shard_is_not_green_and_still_merges(project):
    options = ("-k", "good[fp32-cpu]", "--depth", "quick", "-n", "0")
    assert [cli(project, "run", *options, "--shard", f"{at}/2", "--out", at).returncode for at in "12"] == [0, 3]
    assert invoke("report", "1", "2").exit_code == 0
    assert statuses(project) == {"good[fp32-cpu]": "passed"}


def test_shards_from_pytest_and_from_the_command_merge(tmp_path, monkeypatch):
    files = {"pytest.ini": SETTINGS, "cases/c.yaml": CASES, "cases/d.yaml": "other: {op: torch.abs, inputs: {x: [3]}}"}
    monkeypatch.chdir(write(tmp_path, files))
    chosen = ("-k", "good and 16-cpu]")
    assert cli(tmp_path, "run", *chosen, "--depth", "quick", "--shard", "1/2", "--out", "1").returncode == 0
    assert pytest_in(tmp_path, *chosen, "--harness-shard=2/2", "--harness-out=2").returncode == 0
    assert invoke("report", "1", "2").exit_code == 0
    assert statuses(tmp_path) == {"good[fp16-cpu]": "passed", "good[bf16-cpu]": "passed"}


def test_a_worker_with_its_own_checkout_needs_no_shared_disk(tmp_path):
    kernel = "import os\ndef op(x):\n    open('ran', 'w').close()\n    return x.abs()"
    cases = CASES + "    own: {op: k.py:op, inputs: {x: [3]}}\n    edited: {op: torch.abs, inputs: {x: [4]}}"
    files = {"pytest.ini": SETTINGS, "cases/c.yaml": cases, "cases/k.py": kernel}
    controller = write(tmp_path / "controller", files)
    worker = write(tmp_path / "worker", {**files, "cases/c.yaml": cases.replace("[4]", "[5]")})
    options = ("--harness-dtype=fp32", "--harness-device=cpu")
    done = pytest_in(controller, "--dist=load", f"--tx=popen//chdir={worker}", *options)
    assert list(statuses(controller).values()) == ["passed", "failed", "known", "passed", "passed", "error"], (
        done.output
    )
    assert "has another version of this case" in done.stdout
    assert [(folder / "ran").exists() for folder in (controller, worker)] == [False, True]
    assert not (worker / "reports").exists()
    assert (controller / "reports/latest/failures/bad-fp32-cpu/repro.py").is_file()


def test_a_worker_that_lacks_a_case_fails_the_run(tmp_path):
    good = "good: {op: torch.abs, inputs: {x: [3]}}\n"
    controller = write(
        tmp_path / "controller", {"pytest.ini": SETTINGS, "cases/c.yaml": good + good.replace("good", "new")}
    )
    worker = write(tmp_path / "worker", {"pytest.ini": SETTINGS, "cases/c.yaml": good})
    done = pytest_in(controller, "--dist=load", f"--tx=popen//chdir={worker}", "-k", "fp32-cpu")
    assert (done.returncode, "lacks the cases new" in done.stdout) == (1, True), done.output
    assert stored(controller)["complete"] is False
