"""Looks at the Triton code that the samples did not run: an autotuner's other configs, and a kernel never launched."""

from dataclasses import replace

from ....plan.execution import Actor
from ....subjects.interpreter.record import IDLE, MOST_CONFIGS, listed
from ....subjects.interpreter.search import kernel_named_by
from .base import Judged, OnFewSamples, Probe

OTHER_CONFIGS = "other_configs"


class OtherConfigs(OnFewSamples):
    """A GPU may pick any config, so each must be right."""

    def probe(self, judged: Judged) -> None:
        record = self.context.stages.interpretation
        if judged.has_other_masks or self.context.check.stochastic:
            return
        count = self.context.log.take("number of configs", None, lambda: record.most_configs)
        for offset in range(1, min(count, MOST_CONFIGS)):
            self._try_configs(judged, offset)

    def _try_configs(self, judged: Judged, offset: int) -> None:
        context, upstream = self.context, judged.upstream
        record = context.stages.interpretation
        with record.other_configs(offset) as taken, context.stages.running(Actor.SUBJECT):
            run = self.subject.start(judged.found.sample, OTHER_CONFIGS)
            outputs = dict(run.outputs)
            if upstream and all(key in outputs and outputs[key].shape == upstream[key].shape for key in upstream):
                outputs |= self.subject.backward(run, upstream)
            damage = run.damage()
        configs = context.log.take("configs", None, lambda: listed(taken))
        for fault in damage:
            context.builder.fail(fault)
        for fault in self.newly_wrong(judged, outputs):
            detail = f"{fault.output} is wrong if the autotuner picks {configs}"
            context.builder.fail(replace(fault, detail=detail, probe=OTHER_CONFIGS, setup={"offset": offset}))


class IdleKernel(Probe):
    """A wrapper that falls back to torch on the CPU would pass, whatever its kernel does."""

    def after(self, judged: Judged) -> None:
        """Any sample may yet launch a kernel."""

    def finish(self) -> None:
        context = self.context
        record = context.stages.interpretation

        def search() -> str:
            return "" if record.has_launched or context.check.device != "cpu" else kernel_named_by(self.subject.code)

        if name := context.log.take("idle kernel", None, search):
            record.has_idle_kernel = context.how.recorded is None
            context.builder.note(f"{IDLE}, though its code names {name}; this result says nothing about that kernel")
