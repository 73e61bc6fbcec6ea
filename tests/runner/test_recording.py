"""Record there, verify here."""

import json
import shutil

import numpy as np
import pytest
from safetensors import safe_open
from support import ROOT, cli, interrupted, invoke, made_once, statuses, stored, write

from harness.results import recording
from harness.runner import recordings
from harness.runner.driver import Driver
from harness.spec.load import load
from harness.spec.options import Options

PROJECT = {
    "cases/kernels.py": """
        import os, torch
        import only_there
        from helpers import FACTOR

        def is_there(x):
            return x.device.type == "lazy"

        def right(x): return x.tanh()
        def wrong(x): return x.tanh() * (FACTOR if is_there(x) else 1)
        def crashes(x): os._exit(3)

        class Wrong(torch.optim.SGD):
            def __init__(self, params, lr, momentum):
                super().__init__(params, lr, momentum)
                self.param_groups[0]["lr"] *= FACTOR if is_there(self.param_groups[0]["params"][0]) else 1
    """,
    "cases/helpers.py": "FACTOR = 1.01",
    "only_there.py": "",
    "cases/c.yaml": """
        tanh:
          reference: torch.tanh
          inputs: {x: [B, 5]}
          variants: {right: {op: kernels.py:right}, wrong: {op: kernels.py:wrong}, crashes: {op: kernels.py:crashes}}
        softmax:
          op: torch.softmax
          inputs: {x: [B, 5]}
          args: {dim: 1}
          examples: [{inputs: {x: [1]}, raises: IndexError}]
        linear: {module: torch.nn.Linear, init: [5, 3], inputs: {x: [B, 5]}}
        sgd:
          reference: sgd
          args: {lr: 0.1, momentum: 0.9}
          params: [[9]]
          steps: 2
          variants: {right: {optimizer: torch.optim.SGD}, wrong: {optimizer: kernels.py:Wrong}}
    """,
}
OPTIONS = ("--depth", "quick", "--dtype", "fp32", "-n", "0")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    def make(folder):
        done = cli(write(folder, PROJECT), "record", "--device", "lazy", "--seed", "3", "--out", "rec", *OPTIONS)
        assert done.returncode == 0, done.output

    return made_once(tmp_path_factory, "recorded", make)


@pytest.fixture
def here(original, tmp_path, monkeypatch):
    """A copy in another folder, as on another machine."""
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "here"))
    return tmp_path / "here"


def figures(result):
    return {key: result[key] for key in ("status", "reason", "samples", "outputs", "failures", "drift")}


def test_a_recording_gets_the_verdicts_of_a_live_run_in_another_process(here):
    done = cli(here, "verify", "rec", "-n", "2")
    assert done.returncode == 1, done.output
    expected = {"tanh[right": "passed", "tanh[wrong": "failed", "tanh[crashes": "error", "softmax[": "passed"}
    expected |= {"linear[": "passed", "sgd[right": "passed", "sgd[wrong": "failed"}
    wanted = [status for found in expected.values() for status in (found, "skipped" if found == "error" else found)]
    assert list(statuses(here).values()) == wanted
    run = stored(here)
    assert [figures(r) for r in run["results"][::2]] == [figures(r) for r in stored(here, "rec")["results"]]
    assert run["results"][3]["outputs"][0]["sides"]["nearer"] == "cpu"
    assert (run["environment"]["seed"], list(run["environment"]["devices"])) == (3, ["cpu"])
    assert "lazy" in run["recorded"]["devices"]
    assert "from a recording made with torch" in (here / "reports/latest/report.md").read_text()
    assert run["results"][2]["replay"] == "harness verify rec cases/c.yaml -k 'tanh[wrong-fp32-lazy]'"


def test_what_the_recording_lacks_is_named(here):
    write(here, {"cases/later.yaml": "later: {op: torch.abs, inputs: {x: [3]}}"})
    assert (
        "not in the recording, and so not checked: later"
        in cli(here, "verify", "rec", "cases", "-k", "linear", "-n", "0").stdout
    )
    assert (
        cli(
            here, "record", "-k", "later or linear", "--device", "cpu", "--shard", "2/2", "--out", "part", *OPTIONS
        ).returncode
        == 0
    )
    assert "(shard 2/2)" in cli(here, "verify", "part", "-n", "0").stdout
    assert "shard 1/2 is missing" in invoke("report").output


def test_a_subject_that_cannot_be_imported_here_is_still_judged(here):
    (here / "only_there.py").unlink()
    assert cli(here, "verify", "rec", "-k", "wrong or tanh[right", "-n", "0").returncode == 1
    assert list(statuses(here).values()) == ["passed", "skipped", "failed", "skipped", "failed", "skipped"]


def test_outputs_are_safetensors_and_nothing_else_is_left(original):
    manifest = json.loads((original / "rec/recording.json").read_text())
    tapes = [check["tape"] for check in manifest["checks"] if check["tape"]]
    assert sorted(path.name for path in (original / "rec").iterdir()) == sorted(
        [*tapes, "recording.json", "report.html", "report.md", "results.json"]
    )
    assert (manifest["format"], manifest["protocol"], len(tapes)) == (1, 2, 6)
    assert safe_open(original / "rec" / tapes[0], "pt").keys()


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def tape(folder):
    return next((folder / "rec").glob("tanh-wrong*"))


DAMAGE = {
    "was altered: it does not match": lambda f: edit(tape(f), lambda data: data[:-1] + bytes([data[-1] ^ 1])),
    "tanh[wrong-fp32-lazy] is truncated": lambda f: edit(tape(f), lambda data: data[:-100]),
    "tanh[wrong-fp32-lazy] is missing": lambda f: tape(f).unlink(),
    "tanh[wrong-fp32-lazy] ": lambda f: shutil.copy(next((f / "rec").glob("tanh-right*")), tape(f)),
    "recording.json: the recording was altered": lambda f: edit(
        f / "rec/recording.json", lambda data: data.replace(b'"error"', b'"skipped"')
    ),
    "recording.json: this file is truncated": lambda f: edit(f / "rec/recording.json", lambda data: data[:500]),
    "has format 2": lambda f: edit(f / "rec/recording.json", lambda data: data.replace(b'"format": 1', b'"format": 2')),
    "it has no recording.json": lambda f: (f / "rec/recording.json").unlink(),
    "stale: the case softmax": lambda f: edit(f / "cases/c.yaml", lambda data: data.replace(b"dim: 1", b"dim: -1")),
    "stale: the case sgd": lambda f: edit(f / "cases/kernels.py", lambda data: data + b"# mended\n"),
    "stale: the case tanh": lambda f: edit(f / "cases/helpers.py", lambda data: data.replace(b"1.01", b"1")),
    "case linear was not found": lambda f: edit(f / "cases/c.yaml", lambda data: data.replace(b"linear:", b"dense:")),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_or_stale_recording_is_refused_by_name(here, message):
    DAMAGE[message](here)
    done = invoke("verify", "rec")
    assert (done.exit_code, message in done.output) == (2, True), done.output
    assert not (here / "reports").exists()


def test_a_recording_of_a_later_protocol_asks_for_an_upgrade(here):
    later = recording.read_manifest(here / "rec").model_copy(update={"protocol": recording.LATEST_PROTOCOL + 1})
    recording.write_manifest(later, here / "rec")
    done = invoke("verify", "rec")
    assert (done.exit_code, done.output) == (
        2,
        "rec/recording.json: it has protocol 3, and this release knows up to 2; upgrade the harness\n",
    )


def verified(folder, cases):
    manifest, found = recording.read_manifest(folder), load([cases], Options.max_memory)
    with Driver(Options(isolate=False)) as driver:
        answers = driver.run(recordings.verifying_tasks(manifest, folder, found))
    return {answer.result.id: answer.result for answer in answers}


def test_line_endings_comments_and_known_entries_do_not_make_it_stale(here):
    known = b"# A comment.\ntanh:\n  known: [{variant: wrong, device: lazy, reason: on purpose}]"
    edit(here / "cases/c.yaml", lambda data: data.replace(b"tanh:\n", known + b"\n", 1))
    for name in ("c.yaml", "kernels.py"):
        edit(here / "cases" / name, lambda data: data.replace(b"\n", b"\r\n"))
    assert verified(here / "rec", here / "cases")["tanh[wrong-fp32-lazy]"].status == "known"


def test_other_inputs_are_refused_and_a_new_recording_replaces_the_old(tmp_path):
    write(tmp_path, {"c.yaml": "c: {op: torch.tanh, inputs: {x: {file: x.npy}}}", "rec/notes.txt": "mine"})
    np.save(tmp_path / "x.npy", np.arange(9.0))
    record = ("record", "c.yaml", "--device", "cpu:default", "--out", "rec", *OPTIONS)
    assert cli(tmp_path, *record).returncode == 0
    np.save(tmp_path / "x.npy", np.arange(9.0) / 2)
    done = cli(tmp_path, "verify", "rec", "-n", "0")
    assert done.returncode == 2
    assert "c[cpu:default-fp32-cpu]: the recording is stale: it was made with other inputs" in done.stdout

    assert cli(tmp_path, *record).returncode == 0
    assert len(list(tmp_path.glob("rec/*.safetensors"))) == 1
    assert (tmp_path / "rec/notes.txt").read_text() == "mine"
    assert cli(tmp_path, "verify", "rec", "-n", "0").returncode == 0
    assert statuses(tmp_path) == {"c[cpu:default-fp32-cpu]": "passed", "c[cpu:default-fp32-cpu-vs-cpu]": "passed"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_an_interrupted_or_empty_recording_leaves_the_whole_one(here):
    before = contents(here / "rec")
    assert interrupted(here / "stuck", "record", "--out", here / "rec", "-n", "0") == 130
    assert cli(here, "record", "--device", "ipu", "--out", "rec", *OPTIONS).returncode == 3
    assert contents(here / "rec") == before


def test_a_run_can_leave_a_recording_and_keeps_its_exit_code(here):
    done = cli(here, "run", "-k", "tanh[wrong", "--device", "lazy", "--record", "other", *OPTIONS)
    assert done.returncode == 1
    live = {result["id"]: result["failures"] for result in stored(here)["results"]}
    again = verified(here / "other", here / "cases")
    assert {name: json.loads(result.to_json())["failures"] for name, result in again.items()} == live


def test_a_recording_of_format_1_still_verifies():
    """It was made with another torch. If this fails, samples or hashes have changed, and users' recordings are lost."""
    folder = ROOT / "tests/stored/recording_1"
    results = verified(folder, folder / "cases.yaml")
    assert recording.read_manifest(folder).environment.torch.startswith("2.11")
    assert recording.read_manifest(folder).protocol == 1
    assert len(results) == 6
    assert {result.status for result in results.values()} == {"passed"}, results


def test_the_command_verifies_a_recording_of_format_1(tmp_path):
    folder = ROOT / "tests/stored/recording_1"
    done = cli(tmp_path, "verify", folder, folder / "cases.yaml", "-n", "1", "--timeout", "300")
    assert (done.returncode, list(statuses(tmp_path).values())) == (0, ["passed"] * 6), done.output
    assert all(result["replay"].endswith(" --timeout 300") for result in stored(tmp_path)["results"])


def test_a_recording_of_samples_that_are_judged_by_rows_still_verifies():
    folder = ROOT / "tests/stored/recording_by_rows"
    results = verified(folder, folder / "cases.yaml")
    assert [result.status for result in results.values()] == ["passed"] * 4, results
    assert all("250 of its 2,000 rows" in " ".join(result.notes) for result in results.values())
    assert "only the rms error of grad.w was judged" in " ".join(results["scaled[fp32-cpu]"].notes)


def test_a_recording_of_protocol_2_still_verifies():
    folder = ROOT / "tests/stored/recording_2"
    results = verified(folder, folder / "cases.yaml")
    assert recording.read_manifest(folder).protocol == 2
    assert [result.status for result in results.values()] == ["passed"] * 4, results
