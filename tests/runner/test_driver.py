"""How the driver shares tasks among its workers."""

import os
from dataclasses import dataclass

import pytest

import harness
from harness.plan.planning import plan
from harness.results.result import Result
from harness.runner.driver import Backlog, Driver
from harness.runner.tasks import RunTask, Task
from harness.spec.options import Options


def checks(**variants_by_case):
    """One family for each case."""
    found = []
    for name, count in variants_by_case.items():
        variants = {f"v{number}": None for number in range(count)}
        case = harness.Case(name=name, op="torch.abs", inputs={"x": [3]}, variants=variants)
        found += plan(case, Options(device=("cpu",), dtype=("fp32",)))
    return found


@dataclass(frozen=True)
class WhereTask(Task):
    def perform(self, how, cache):
        return Result(**self.check.labels, status="passed"), (os.getpid(), how.worker)


def test_a_worker_keeps_to_a_family_and_then_helps_with_the_longest():
    a0, a1, a2, a3, b0, b1 = checks(a=4, b=2)
    backlog = Backlog([RunTask(check) for check in (a0, b0, a1, b1, a2, a3)])
    first, second = backlog.share(), backlog.share()
    assert [next(worker) for worker in (first, second, second, second, first)] == [0, 1, 3, 2, 4]
    assert (list(second), list(first)) == ([5], [])


def test_each_worker_has_a_number_and_keeps_its_child_from_one_batch_to_the_next():
    tasks = [WhereTask(check) for check in checks(a=2, b=2)]
    with Driver(Options(), workers=2) as driver:
        answers = driver.run(tasks) + driver.run(tasks)
    assert [answer.result.id for answer in answers] == [task.check.id for task in tasks] * 2
    places = {answer.extra for answer in answers}
    assert sorted(worker for _, worker in places) == [0, 1]
    for child, _ in places:
        with pytest.raises(ProcessLookupError):
            os.kill(child, 0)


def test_an_error_in_a_workers_thread_reaches_the_caller():
    class LocalTask(WhereTask):
        """It cannot be sent to a child."""

    with Driver(Options(), workers=2) as driver, pytest.raises(Exception, match="local object"):
        driver.run([LocalTask(check) for check in checks(a=1)])
