"""Runs a sample again, on other junk. What differs is judged too, so that a race does not pass by its better run."""

from dataclasses import replace

from ....plan.execution import Actor
from ...common.compare import differences
from ...common.execute import Context
from ..judge import OpJudge
from ..subject import OpSubject
from .base import Judged, Probe

_REMEMBERED = 64
_OF_VALUES = ("values", "part", "within", "alone", "upstream")


class Repeat(Probe):
    suits_random_ops = True

    def __init__(self, context: Context, subject: OpSubject, judge: OpJudge) -> None:
        super().__init__(context, subject, judge)
        self._repeated: list[object] = []

    def after(self, judged: Judged) -> None:
        first, upstream, builder = judged.found, judged.upstream, self.context.builder
        # Once for each size and layout: a race depends on those, and hardly on the values.
        coordinates = first.sample.where.coordinates
        place = {name: value for name, value in coordinates.items() if name not in _OF_VALUES}
        if judged.has_other_masks:
            return
        if self.context.check.stochastic or place in self._repeated[-_REMEMBERED:]:
            return
        self._repeated.append(place)
        with self.context.stages.running(Actor.SUBJECT):
            run = self.subject.start(first.sample, "again", junk=1 if len(self._repeated) % 2 else -1)
            outputs = dict(run.outputs)
            if upstream and all(key in outputs and outputs[key].shape == upstream[key].shape for key in upstream):
                outputs |= self.subject.backward(run, upstream)
            damage = run.damage()
        for fault in damage:
            builder.fail(fault)
        varying = differences({key: first.outputs[key] for key in judged.sound}, outputs)
        builder.varies(varying)
        if varying:
            self.judge.judge_alone(replace(first, outputs=outputs, is_new=False), varying)
