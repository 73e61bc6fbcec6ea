"""The candidate's process. It records each trial, and judges nothing that counts."""

import os
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...plan.execution import Execution
from ...results.run import replace_file
from ...spec import resolve
from ...subjects import settings
from ...subjects.interpreter.cuda import may_want_cuda
from ...subjects.interpreter.session import interpret_triton
from . import files, models, weights
from .job import ANSWER, CALL_LOG, JOB, TRIAL, Answer, Job, Trial
from .patches import Functions
from .process import end_with_parent


class _Pair:
    """An instance of each model, with the same weights."""

    def __init__(self, job: Job, trial: Trial) -> None:
        self.seed = trial.weights_seed
        self.reference = models.prepared(models.reference_model(job, self.seed), job, "cpu")
        model = files.required(job.candidate, ["ModelNew", "Model"])
        self._candidate = models.prepared(files.built(model, job.reference, self.seed, job.device), job, job.device)
        ours, theirs = weights.weights(self.reference), weights.held(self._candidate)
        self._names = weights.matched(ours, theirs)
        self.unmatched = [name for name, _ in self.reference.named_parameters() if name not in self._names]
        self.has_others = len(theirs) > len(self._names)
        if trial.varies_constants:
            weights.vary_constants(self.reference, self.seed)
        for name, other in self._names.items():
            # Not through `detach`, so that a cache which watches the version sees the change.
            with torch.no_grad():
                theirs[other].copy_(ours[name])

    def forward(self, parameters: Mapping[str, Tensor], inputs: tuple[Any, ...]) -> Any:
        own = {self._names[name]: tensor for name, tensor in parameters.items() if name in self._names}
        return torch.func.functional_call(self._candidate, own, inputs) if own else self._candidate(*inputs)


def _new_pair(job: Job, trial: Trial) -> _Pair:
    """A file of Triton kernels may ask for the GPU while it is imported, or while it builds its model."""
    try:
        return _Pair(job, trial)
    except Exception as error:
        if not may_want_cuda(error):
            raise
    with interpret_triton(pretend_cuda=True):
        return _Pair(job, trial)


class _Session:
    def __init__(self, folder: Path) -> None:
        self._folder, self._job = folder, Job.model_validate_json((folder / JOB).read_text(encoding="utf-8"))
        with resolve.importing_from(self._job.reference.parent):
            files.defined(self._job.reference, [])
        self._functions = Functions()
        self._pair: _Pair | None = None

    def answer(self) -> Answer:
        try:
            with resolve.importing_from(self._job.reference.parent), resolve.importing_from(self._job.candidate.parent):
                answer = self._run()
        except BaseException as error:
            traceback.print_exc()
            answer = Answer(kind="exception", reason=f"loading the candidate raised {type(error).__name__}: {error}")
        if replaced := self._functions.replaced():
            return Answer(kind="tampering", reason=f"the candidate replaced {', '.join(replaced[:5])}")
        return answer

    def _run(self) -> Answer:
        job = self._job
        trial = Trial(*torch.load(self._folder / TRIAL, weights_only=False))
        if self._pair is None or self._pair.seed != trial.weights_seed:
            self._pair = None
            with settings.settings(job.device):
                self._pair = _new_pair(job, trial)
        pair, how = self._pair, Execution(max_memory=job.max_memory, control=False, record_to=self._folder / CALL_LOG)
        result = models.checked(job, trial, pair.reference, pair.forward, how)
        return Answer(result=result, unmatched=pair.unmatched, has_others=pair.has_others)


def main(folder: Path, parent: int) -> None:
    end_with_parent(parent)
    requests = os.fdopen(os.dup(0), "rb")
    # A candidate that reads must not take a request.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    session = _Session(folder)
    while requests.readline():
        replace_file(folder / ANSWER, session.answer().to_json())


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
