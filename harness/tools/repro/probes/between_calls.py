"""The `repro.py` of each fault between calls: a plain first call, and then the calls that go wrong."""

from collections.abc import Callable

from ....checks.op.memory import run_plainly
from ....checks.op.probes.calls import aliases, backwards, stale
from ....checks.op.probes.calls.samples import RESIZED, TrialSamples
from ....checks.op.reference import OpReference
from ....inputs.protocol import latest_protocol
from ....inputs.sample import Sample
from ....plan.check import output_key
from ....subjects.call_sequence import OWN
from ..stored import from_sample
from .base import ProbeScript

_NO_LIMIT = 2**62

_RUN = '''
def run(inputs, forward=call):
    """The outputs, and then the gradients."""
    outputs = forward(inputs)
    return {{name: out.detach().clone() for name, out in outputs.items()}}, {gradients}

'''
_REFILL = '''
def refill(inputs, values, names):
    """In place, as a weight loader or a kernel writes. The version counters stay as they are."""
    for name in names:
        once = tuple(slice(None if stride else 1) for stride in inputs[name].stride())
        inputs[name].data[once] = values[name][once]

'''
_SEED = """
def seed():
    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(0)

"""


class _Calls:
    """Writes what all of these scripts start with, and the lines that several need."""

    def __init__(self, repro: ProbeScript, *, needs_others: bool = True) -> None:
        self.repro, self.add, self.setup = repro, repro.add, repro.script.failure.setup
        check, reference = repro.script.check, OpReference(repro.op)
        self.maker = TrialSamples(check, latest_protocol(check.depth, (), _NO_LIMIT), reference, repro.subject.module)
        outputs = run_plainly(reference, repro.sample.forward_only(), _NO_LIMIT).outputs
        shapes = {output_key(name): out.shape for name, out in outputs.items()}
        self.samples = self.maker.around(repro.sample, shapes, self.setup.get("cuts", 0)).samples
        if self.samples[OWN] is not repro.sample:
            repro.sample, repro.needs_whole_check = self.samples[OWN], True
            repro.tensors.clear()
            repro.tensors.update(from_sample(repro.sample)[1])
        repro.needs_whole_check |= bool(self.setup.get("is_late"))
        self.has_backward = bool(repro.sample.upstream.given)
        self.others = {"other": self.samples[self.setup["values"]]} if needs_others else {}

    def begin(self, **resized: Sample) -> None:
        """Each of `resized` gets functions of its own, such as `place_resized` and `call_resized`."""
        repro, add = self.repro, self.add
        samples = self.others | resized
        for label, sample in samples.items():
            repro.tensors |= {f"{label}/{name}": values for name, values in sample.tensors.items()}
        repro.begin(has_backward=self.has_backward)
        for label, sample in samples.items():
            add(f"{label} = {{name: t[f'{label}/{{name}}'] for name in {list(sample.tensors)}}}")
        for label, sample in resized.items():
            repro.define_functions(sample, f"_{label}")
        add("", _RUN.format(gradients="backward(inputs, outputs, upstream)" if self.has_backward else "{}"))
        if self.setup.get("random"):
            repro.script.imports |= {"import numpy", "import random"}
            add(_SEED)
        self.seed()
        add("own = place(t)", "first_outputs, first_grads = run(own)", "")

    def seed(self) -> None:
        if self.setup.get("random"):
            self.add("seed()")

    def disturb(self, inputs: str, call: str = "call") -> None:
        self.add(f"results = {call}({inputs})")
        if self.has_backward:
            self.add(f"backward({inputs}, results, {{name: torch.ones_like(results[name]) for name in upstream}})")

    def end(self, *lines: str) -> None:
        """The lines compute `outputs` or `grads`."""
        self.seed()
        self.add(*lines)
        if (key := self.repro.output) is None:
            return
        tensors = "grads" if key.is_gradient else "outputs"
        got = f"{tensors}[{key.path!r}]"
        if self.repro.script.failure.allowed is not None and not self.setup.get("random"):
            return self.repro.assert_element(got)
        self.add(f"want = first_{tensors}[{key.path!r}]", f"torch.testing.assert_close({got}, want, equal_nan=True)")

    def failing(self) -> str:
        assert self.repro.output is not None
        return repr(self.repro.output.path)


def _same_storage(repro: ProbeScript) -> None:
    calls = _Calls(repro)
    calls.begin()
    changed = calls.setup["changed"]
    calls.add(_REFILL, f"inputs = place(t | {{name: other[name] for name in {changed}}})")
    calls.disturb("inputs")
    calls.end(f"refill(inputs, t, {list(repro.sample.tensors)})", "outputs, grads = run(inputs)")


def _new_address(repro: ProbeScript) -> None:
    calls = _Calls(repro)
    calls.begin()
    calls.add(_REFILL, "old = place(other)", "first_outputs, first_grads = run(old)")
    calls.end(f"refill(old, t, {list(repro.sample.tensors)})", "outputs, grads = run(place(other))")


def _ignored_values(repro: ProbeScript) -> None:
    calls = _Calls(repro)
    calls.begin()
    name = calls.failing()
    calls.add(_REFILL, f"refill(own, t, {list(repro.sample.tensors)})", f"refill(own, other, {calls.setup['changed']})")
    calls.seed()
    calls.add(f'assert not torch.equal(call(own)[{name}], first_outputs[{name}]), "the new values changed nothing"')


def _other_shape(repro: ProbeScript) -> None:
    calls = _Calls(repro, needs_others=False)
    _after_shapes(calls, {RESIZED: calls.samples[RESIZED]})


def _earlier_shapes(repro: ProbeScript) -> None:
    calls, sample = _Calls(repro, needs_others=False), repro.sample
    sizes = [{**sample.names, **sizes} for sizes in calls.setup["sizes"]]
    alike = [names for names in sizes if calls.maker.share_a_module(names, sample.names)]
    _after_shapes(calls, {f"{RESIZED}{at}": calls.maker.drawn_at(sample, names) for at, names in enumerate(alike)})


def _after_shapes(calls: _Calls, resized: dict[str, Sample]) -> None:
    calls.begin(**resized)
    for label in resized:
        calls.add(f"inputs = place_{label}({label})")
        calls.disturb("inputs", f"call_{label}")
    calls.end("outputs, grads = run(place(t))")


def _two_forwards(repro: ProbeScript) -> None:
    calls = _Calls(repro)
    is_resized = calls.setup["last"] == RESIZED
    calls.begin(**({RESIZED: calls.samples[RESIZED]} if is_resized else {}))
    calls.end(
        "inputs, others = place(t), place(other)",
        "outputs, results = call(inputs), call(others)",
        "third = call_resized(place_resized(resized))" if is_resized else "third = call(place(other))",
        "backward(others, results, {name: torch.ones_like(results[name]) for name in upstream})",
        "grads = backward(inputs, outputs, upstream)",
    )


def _second_backward(repro: ProbeScript) -> None:
    calls = _Calls(repro, needs_others=False)
    calls.begin()
    calls.end(
        "inputs = place(t)",
        "outputs = call(inputs)",
        "first_grads = backward(inputs, outputs, upstream, retain_graph=True)",
        "first_grads = {name: grad.clone() for name, grad in first_grads.items()}",
        "try:\n    grads = backward(inputs, outputs, upstream)\nexcept RuntimeError:",
        "    grads = first_grads  # it may refuse",
    )


def _checkpoint(repro: ProbeScript) -> None:
    calls = _Calls(repro, needs_others=False)
    calls.begin()
    repro.script.imports.add("from torch.utils.checkpoint import checkpoint")
    copies = f"inputs | {{name: inputs[name].clone() for name in {list(repro.sample.signature.writable)}}}"
    forward = f"lambda *_: call({copies if repro.sample.signature.writable else 'inputs'})"
    calls.end(
        f"outputs, grads = run(place(t), lambda inputs: checkpoint({forward}, *inputs.values(), use_reentrant=False))"
    )


def _one_input(repro: ProbeScript) -> None:
    calls = _Calls(repro, needs_others=False)
    calls.begin()
    calls.end(f"outputs, grads = run(place(t, gradients=[{calls.setup['input']!r}]))")


def _one_output(repro: ProbeScript) -> None:
    calls = _Calls(repro, needs_others=False)
    calls.begin()
    name = repr(calls.setup["output"])
    calls.end("inputs = place(t)", f"grads = backward(inputs, call(inputs), {{{name}: upstream[{name}]}})")


def _overwritten_result(repro: ProbeScript) -> None:
    calls = _Calls(repro)
    calls.begin()
    assert repro.output is not None
    name = calls.failing()
    kept = "backward(inputs, call(inputs), upstream)" if repro.output.is_gradient else "call(inputs)"
    calls.add("inputs, others = place(t), place(other)", f"kept = {kept}[{name}]", "before = kept.detach().clone()")
    calls.disturb("others")
    calls.add('torch.testing.assert_close(kept, before, rtol=0, atol=0, equal_nan=True, msg="it was overwritten")')


def _alias(repro: ProbeScript) -> None:
    calls = _Calls(repro, needs_others=False)
    calls.begin()
    name, other = calls.failing(), repr(calls.setup.get("other"))
    theirs = {aliases.OF_INPUT.probe: f"inputs[{other}]", aliases.OF_OUTPUT.probe: f"outputs[{other}]"}
    calls.add(
        "inputs = place(t)",
        "outputs = call(inputs)",
        f"theirs = {theirs.get(str(repro.script.failure.probe), f'call(place(t))[{name}]')}",
        "before = theirs.detach().clone()",
        f"ours = outputs[{name}].data",
        "ours = ours[tuple(slice(None if stride else 1) for stride in ours.stride())]",
        "ours.copy_(ours == 0)",
        'torch.testing.assert_close(theirs, before, rtol=0, atol=0, equal_nan=True, msg="they share their memory")',
    )


WRITERS: dict[str, Callable[[ProbeScript], None]] = {
    stale.SAME_STORAGE.probe: _same_storage,
    stale.NEW_ADDRESS.probe: _new_address,
    stale.IGNORED.probe: _ignored_values,
    stale.OTHER_SHAPE.probe: _other_shape,
    stale.EARLIER_SHAPES.probe: _earlier_shapes,
    backwards.INTERLEAVED.probe: _two_forwards,
    backwards.SECOND.probe: _second_backward,
    backwards.CHECKPOINTED.probe: _checkpoint,
    backwards.ONE_INPUT.probe: _one_input,
    backwards.ONE_OUTPUT.probe: _one_output,
    aliases.OVERWRITTEN.probe: _overwritten_result,
    aliases.OF_INPUT.probe: _alias,
    aliases.OF_OUTPUT.probe: _alias,
    aliases.OF_BUFFER.probe: _alias,
}
