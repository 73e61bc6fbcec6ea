"""Checks a large sample without rows: closely in a smaller call, and then coarsely at full size."""

from collections.abc import Callable
from dataclasses import replace

from ...inputs.sample import Sample
from ...results.opening import TOO_LARGE
from ...subjects.devices import is_fatal
from ..common.execute import Context
from ..result.faults import StageError
from .full_size import FullSize, SmallerCall
from .one_sample import OnlyOneSize
from .parts import Rowless
from .probes.base import Judged
from .reference import OpReference
from .smaller_call import IF_ONE_SIZE, shapes_in
from .subject import OpSubject

_WAY_OUT = "raise the limit on memory"
_IF_ONE_SIZE = f"if the subject is meant for one size, {_WAY_OUT}"


class RowlessCheck:
    """`judge` takes a smaller call through the main loop, and `forget` frees its reference."""

    def __init__(
        self,
        context: Context,
        subject: OpSubject,
        reference: OpReference,
        judge: Callable[[Sample], Judged],
        forget: Callable[[], None],
    ) -> None:
        self._context, self._subject, self._reference = context, subject, reference
        self._judge, self._forget = judge, forget

    def run(self, rowless: Rowless) -> None:
        builder, part = self._context.builder, rowless.plan.calls.smaller(rowless.sample)
        full_size = FullSize(self._context, self._subject, self._reference, rowless)
        call = f"a smaller call, with {shapes_in(part)}"
        builder.note(f"{TOO_LARGE} a tolerance of each element, so those were judged in {call}")
        builder.hint(IF_ONE_SIZE)
        try:
            smaller = self._smaller_call(part)
        except StageError as error:
            if not error.actor.is_subject or is_fatal(error.cause):
                raise
            self._forget()
            # It may raise at any size.
            full_size.run_subject()
            builder.cannot_pass(f"the subject raised {error.summary} only in {call}; {_IF_ONE_SIZE}")
            return
        self._forget()
        if builder.will_fail or not rowless.groups:
            return
        if not smaller.is_comparable:
            builder.cannot_pass(f"it cannot be compared at full size, since it is random or overflows; {_WAY_OUT}")
            return
        full_size.judge(smaller)
        if full_size.errs_as_in(smaller):
            # So its size is not the cause, and it is judged as any sample is.
            self._judge(replace(part, is_size_cleared=True))
        elif smaller.wrong:
            builder.cannot_pass(f"{smaller.flaw}, but only in {call}; {_IF_ONE_SIZE}")

    def _smaller_call(self, part: Sample) -> SmallerCall:
        try:
            judged = self._judge(part)
        except OnlyOneSize as error:
            return SmallerCall.of(error.found, error.wrong)
        smaller = SmallerCall.of(judged.found)
        return smaller if judged.overflow is None else smaller._replace(is_comparable=False)
