"""Makes the `Run` and its reports from the answers, for the command line, pytest and `harness.run` alike."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..plan.check import CaseCheck
from ..plan.planning import describe_shard
from ..reports.files import write_reports
from ..results import failures, outcome
from ..results.result import Result
from ..results.run import Environment, Run
from ..spec.options import Options
from .runner import Answer


class Collector:
    """`checks` are all that were planned, before `keyword` and the shard chose among them.

    `scope` is the run without results: it says what these checks leave out. Nothing is written without `out`.
    """

    def __init__(
        self, checks: Sequence[CaseCheck], scope: Run, options: Options, out: Path | None, keyword: str = ""
    ) -> None:
        self.checks = {check.id: check for check in checks}
        self.options, self.out = options, out
        self._scope, self._keyword = scope, keyword
        self.selected = set(self.checks)  # the ids that must have a result for the run to be complete
        self.results: dict[str, Result] = {}
        self.environments: dict[str, Environment] = {}

    def add(self, answer: Answer[Any]) -> None:
        name = answer.result.id
        if self.out is not None:
            failures.write(self.out, name, answer.files)
        self.environments[name] = answer.environment
        self.results[name] = answer.result

    def mark_incomplete(self) -> None:
        """Some checks could not even be selected."""
        self._scope = self._scope.model_copy(update={"complete": False})

    def judged(self) -> list[Result]:
        """The results so far, in the order of the checks, with their stale `known` entries marked."""
        results = [self.results[name] for name in self.checks if name in self.results]
        if self.options.shard or self._scope.shard:
            # Another shard may match an entry that this one does not.
            return results
        return outcome.mark_stale(results, self.options.strict)

    def finish(self) -> Run:
        """The run as far as it has come. Its reports and saved failures replace those of the run before."""
        options, results = self.options, self.judged()
        environment = Environment(seed=options.seed, depth=options.depth, threads=options.threads)
        for seen in self.environments.values():
            environment = environment.merged(seen)
        shard = describe_shard(list(self.checks.values()), results, options, self._keyword) or self._scope.shard
        complete = self._scope.complete and self.selected <= self.results.keys()
        update = {"complete": complete, "shard": shard, "environment": environment, "results": results}
        run = self._scope.model_copy(update=update)
        if self.out is not None:
            write_reports(run, self.out)
            failures.keep_only(self.out, results)
        return run
