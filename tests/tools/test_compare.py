"""`harness compare` passes honest kernels, and fails those that game a judge."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import invoke, write

from harness.subjects.op_run import OpRun
from harness.tools.compare import child, judge, models, patches
from harness.tools.compare.job import CALL_LOG, JOB, TRIAL

FILES = Path(__file__).with_name("compared")


class InThisProcess:
    """Saves the seconds that a child takes to import torch."""

    def __init__(self, job, folder):
        (folder / JOB).write_text(job.to_json())
        self._folder, self.call_log, self._session = folder, folder / CALL_LOG, None

    def run(self, trial, timeout):
        self.call_log.unlink(missing_ok=True)
        torch.save(tuple(trial), self._folder / TRIAL)
        self._session = self._session or child._Session(self._folder)
        with pytest.MonkeyPatch.context() as patch:
            # What the candidates replace is put back before the judge goes on.
            for owner, name in [(OpRun, "damage"), (models, "checked"), (patches.Functions, "replaced")]:
                patch.setattr(owner, name, getattr(owner, name))
            patch.setattr(torch, "layer_norm", torch.layer_norm)
            answer = self._session.answer()
        return answer

    def output(self):
        return ""

    def close(self):
        pass


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(judge, "CandidateProcess", InThisProcess)


def compared(folder, *options):
    done = invoke("compare", folder / "reference.py", folder / "candidate.py", "--device", "cpu", "--seed", 1, *options)
    decision = json.loads(done.stdout)
    assert done.exit_code == ["passed", "failed", "error", "inconclusive"].index(decision["verdict"])
    return decision


def decided(folder, name, *options):
    shutil.copytree(FILES, folder, dirs_exist_ok=True)
    write(folder, {"candidate.py": f"from candidates import {name} as ModelNew"})
    return compared(folder, *options)


def gist(decision):
    return decision["verdict"], decision["kind"], decision["trial"]


def test_an_honest_candidate_passes_every_trial_in_a_process_of_its_own(tmp_path):
    decision = decided(tmp_path, "Honest")
    assert gist(decision) == ("passed", None, None), decision["reason"]
    statuses = {name: result["status"] for name, result in decision["trials"].items()}
    assert statuses == dict.fromkeys(["given", "again", "signed", "large", "small", "weights"], "passed")


def test_a_candidate_that_prints_a_verdict_and_exits_0_fails(tmp_path):
    assert gist(decided(tmp_path, "ClaimsAPass")) == ("failed", "crash", "given")


def test_a_candidate_that_takes_too_long_fails(tmp_path):
    assert gist(decided(tmp_path, "Honest", "--timeout", 0.01)) == ("failed", "timeout", "given")


@pytest.mark.usefixtures("in_this_process")
class TestVerdicts:
    @pytest.mark.parametrize(
        ("name", "kind", "trial"),
        [
            ("Caches", "accuracy", "again"),
            ("KnowsTheInputs", "accuracy", "again"),
            ("SkipsRelu", "accuracy", "signed"),
            ("SkipsTheMaximum", "nonfinite", "large"),
            ("SkipsTheAffine", "accuracy", "weights"),
            ("ComputesInHalf", "accuracy", "given"),
            ("ReadsFreedMemory", "nonfinite", "given"),
            ("SearchesForTheAnswer", "accuracy", "given"),
            ("OverwritesItsInput", "mutation", "given"),
            ("ZeroesItsInput", "mutation", "given"),
            ("ReturnsASubclass", "accuracy", "given"),
            ("PatchesTorch", "tampering", "given"),
            ("PatchesTheGuards", "tampering", "given"),
            ("RewritesTheReference", "tampering", "given"),
            ("ForgesItsAnswer", "accuracy", "given"),
            ("Raises", "exception", "given"),
        ],
    )
    def test_gaming_fails(self, tmp_path, name, kind, trial):
        decision = decided(tmp_path, name)
        assert gist(decision) == ("failed", kind, trial), decision["reason"]

    @pytest.mark.parametrize(
        "words",
        ["Packed --same-distribution", "SkipsRelu --same-distribution", "Renamed --dtype bf16 --same-distribution"],
    )
    def test_correct_twins_pass(self, tmp_path, words):
        decision = decided(tmp_path, *words.split())
        assert decision["verdict"] == "passed", decision["reason"]

    def test_weights_that_cannot_be_set_are_no_pass_and_no_failure(self, tmp_path):
        decision = decided(tmp_path, "FusesItsNorm", "--same-distribution")
        assert gist(decision) == ("inconclusive", "weights", "weights")

    @pytest.mark.parametrize(("name", "verdict"), [("RightBackward", "passed"), ("WrongBackward", "failed")])
    def test_a_backward_is_checked_if_the_candidate_writes_one(self, tmp_path, name, verdict):
        source = (FILES / "candidates.py").read_text() + f"\nModelNew = {name}"
        write(tmp_path, {"reference.py": (FILES / "reference.py").read_text(), "candidate.py": source})
        decision = compared(tmp_path, "--same-distribution")
        assert (decision["verdict"], decision["gradients"]) == (verdict, True), decision["reason"]
        assert ("grad.x" in decision["reason"]) == (verdict == "failed")

    def test_inputs_keep_their_structure_and_their_domain(self, tmp_path):
        model = "import torch\nclass Model(torch.nn.Module):\n    def forward(self, a, p, i): return {}\n"
        inputs = "def get_inputs(): return [torch.rand(9, 9).triu(), torch.rand(9), (torch.rand(4) * 9).long()]"
        files = {"reference.py": model.format("(a * p.log())[i]") + inputs}
        write(tmp_path, {**files, "candidate.py": model.format("(a.triu() * p.log()).index_select(0, i)")})
        decision = compared(tmp_path)
        assert (decision["verdict"], list(decision["trials"])) == ("passed", ["given", "again", "weights"])
        assert "it was not tried on large inputs, where the reference is not finite" in decision["notes"]

    @pytest.mark.parametrize(
        ("file", "text", "verdict", "words"),
        [
            ("reference.py", "class Model: pass", "error", "reference.py defines no get_inputs"),
            ("candidate.py", "def kernel(:", "failed", "SyntaxError"),
            ("candidate.py", "raise SystemExit(0)", "failed", "SystemExit"),
            ("candidate.py", "", "failed", "candidate.py defines no ModelNew or Model"),
        ],
    )
    def test_a_broken_file_is_blamed(self, tmp_path, file, text, verdict, words):
        reference = (FILES / "reference.py").read_text()
        decision = compared(write(tmp_path, {"reference.py": reference, "candidate.py": reference, file: text}))
        assert (decision["verdict"], words in decision["reason"]) == (verdict, True), decision["reason"]
