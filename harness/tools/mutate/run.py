"""Runs a check with a fault planted in its subject, to see whether it would notice."""

import contextlib
from dataclasses import replace

from ...checks.cases import execute_case
from ...checks.common.context import Context
from ...checks.common.execution import Execution
from ...checks.op.case import OpCaseCheck
from ...checks.op.from_case import op_of
from ...checks.op.reference_cache import ReferenceCache
from ...checks.optimizer.check import OptimizerCheck
from ...checks.result.builder import ResultBuilder
from ...checks.result.faults import Stop
from ...plan.check import CaseCheck
from ...results.result import Result
from .names import Mutant, OptimizerMutant
from .ops import MutantOp
from .optimizers import MutantSetup


def run_mutant(check: CaseCheck, how: Execution, mutant: Mutant, cache: ReferenceCache | None) -> tuple[Result, bool]:
    """The result at the first failure, and whether the fault changed any value."""
    has_changed = True

    def body(outer: Context) -> Result:
        nonlocal has_changed
        context = replace(outer, builder=ResultBuilder(check, outer.how, stop_at_failure=True))
        with contextlib.suppress(Stop):
            if isinstance(mutant, OptimizerMutant):
                setup = MutantSetup(context, check, mutant)
                OptimizerCheck(context, check, setup).run()
                has_changed = setup.has_changed
            else:
                subject = MutantOp(context, op_of(check, context.protocol), mutant)
                OpCaseCheck(context, check, subject, cache and cache.open_for(check, is_mutant=True)).run()
                has_changed = subject.has_changed
        return context.builder.result()

    result = execute_case(check, body, replace(how, control=False))
    return result, has_changed
