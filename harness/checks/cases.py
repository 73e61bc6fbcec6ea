"""Runs the check of a case, whatever its subject is."""

from dataclasses import replace

from ..inputs.protocol import CheckProtocol, first_protocol, latest_protocol
from ..inputs.scenarios import SCENARIOS
from ..plan.check import CaseCheck
from ..plan.execution import Execution
from ..results.result import Result
from ..spec import grid, resolve
from ..spec.case import OpInfoCase, folder
from ..spec.layouts import LAYOUTS
from ..spec.suites import SUITES
from ..subjects import private
from ..subjects.call_log import stored_protocol
from .common.execute import Body, Context, execute
from .common.reference_device import largest_sample
from .op.cache import ReferenceCache
from .op.case import OpCaseCheck
from .op.probes import PROBES
from .opinfo.check import run_opinfo
from .optimizer.check import OptimizerCheck


def run_case(check: CaseCheck, how: Execution, cache: ReferenceCache | None = None) -> Result:
    def body(context: Context) -> Result | None:
        if isinstance(check.case, OpInfoCase):
            return run_opinfo(context, check)
        if check.is_optimizer:
            OptimizerCheck(context, check).run()
        else:
            if how.explains_later:
                context.builder.defer_explanations(how.max_memory)
            OpCaseCheck(context, check, cache=cache and cache.open_for(check)).run()
        return None

    return execute_case(check, body, how)


def readiness(check: CaseCheck, how: Execution) -> Result:
    """Its status is `skipped` if the device, a module or the backend is missing. Nothing is judged."""
    return execute_case(check, lambda context: None, how)


def execute_case(check: CaseCheck, body: Body, how: Execution) -> Result:
    case, protocol = check.case, latest_protocol(check.depth, PROBES, how.max_memory)
    if how.recorded is not None:
        protocol = stored_protocol(how.recorded.log) or first_protocol(check.depth)
    if unknown := _unknown_parts(protocol):
        reason = f"the recording uses {', '.join(unknown)}, which this release does not have; upgrade the harness"
        return Result(**check.labels, status="error", kind="recording", reason=reason)

    def with_notes(context: Context) -> Result | None:
        for name in grid.unused_names(case, next(grid.rows(case))):
            context.builder.note(f"nothing uses the sweep's {name}; to pass it, write args: {{{name}: ${name}}}")
        return body(context)

    if check.device != "cpu":
        how = replace(how, elements=largest_sample(case))
    needs_subject = how.recorded is None or check.compares_devices or case.reference is None
    with resolve.importing_from(folder(case)), private.compiled_code_dropped():
        return execute(check, with_notes, how, protocol, needs_subject=needs_subject)


def _unknown_parts(protocol: CheckProtocol) -> list[str]:
    unknown = [f"the suite {name}" for name in protocol.suites if name not in SUITES]
    unknown += [f"the layout {name}" for name in protocol.layouts if name not in LAYOUTS]
    unknown += [f"the probe {name}" for name in protocol.probes if name not in PROBES]
    return unknown + [f"the scenario {name}" for name in protocol.scenarios if name not in SCENARIOS]
