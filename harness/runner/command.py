"""The command line that runs a check again."""

import shlex
from typing import Any

from ..spec.case import display_path, source_file
from ..spec.option_text import spelled
from ..spec.options import RUNNING, Options
from ..spec.vocabulary import DEFAULT_DEVICES, DEFAULT_DTYPES
from .tasks import Task, VerifyTask


def command_for(task: Task[Any], options: Options) -> str:
    """Empty for a case that has no file."""
    check, file = task.check, source_file(task.check.case)
    if file is None:
        return ""
    if isinstance(task, VerifyTask):
        words = ["verify", display_path(task.recorded.log.parent), display_path(file), "-k", check.id]
    else:
        words = ["run", display_path(file), "-k", check.id]
        if check.backend != check.stated_backend:
            words += ["--backend", check.backend]
        if check.dtype not in (check.case.dtypes or DEFAULT_DTYPES):
            words += ["--dtype", check.dtype]
        if check.device not in (check.case.devices or DEFAULT_DEVICES):
            words += ["--device", check.device]
        words += spelled(Options(depth=check.depth, seed=check.seed), ("depth", "seed"))
    return shlex.join(["harness", *words, *spelled(options, RUNNING)])
