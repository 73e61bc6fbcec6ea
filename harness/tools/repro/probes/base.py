"""What the writer of a probe's `repro.py` is given."""

import textwrap
from dataclasses import dataclass

from torch import Tensor

from ....checks.op.calling import Caller, Op
from ....checks.op.subject import gradient_keys
from ....inputs.sample import Sample
from ....numerics.formats import torch_dtype
from ....plan.check import OutputKey
from ....spec.layouts import layout_of
from ..op_script import output_expression, write_call
from ..script import Script
from ..stored import UPSTREAM_PREFIX

_BACKWARD = '''
def backward(inputs, outputs, upstream, **options):
    """The gradient of each input that needs one."""
    leaves = {name: values for name, values in inputs.items() if values.requires_grad}
    names = [name for name in upstream if outputs[name].requires_grad]
    grads = [None] * len(leaves)
    if names:
        ends, incoming = [outputs[name] for name in names], [upstream[name].clone() for name in names]
        grads = torch.autograd.grad(ends, list(leaves.values()), incoming, allow_unused=True, **options)
    pairs = zip(leaves.items(), grads)
    return {name: torch.zeros_like(leaf) if grad is None else grad.to_dense() for (name, leaf), grad in pairs}

'''


@dataclass
class ProbeScript:
    """A writer calls `begin`, and then adds the lines that show its fault."""

    script: Script
    op: Op
    subject: Caller
    sample: Sample
    output: OutputKey | None  # the one that fails
    tensors: dict[str, Tensor]  # they are saved, and are the script's `t`. A writer may add some before `begin`
    needs_whole_check: bool = False  # a writer sets it if the sample alone would not replay the failure

    def add(self, *lines: str) -> None:
        self.script.lines += lines

    def begin(self, *, has_backward: bool = False) -> None:
        """Defines `t`, `place(t)` for fresh inputs, and `call(inputs)` for the outputs by name.

        With a backward, it also defines `upstream` and `backward(inputs, outputs, upstream)`.
        """
        shown = [name for name in self.tensors if has_backward or not name.startswith(UPSTREAM_PREFIX)]
        self.script.define({name: self.tensors[name] for name in shown})
        self.define_functions(self.sample)
        if has_backward:
            self.add(_BACKWARD, "upstream = {")
            for key, values in self.sample.upstream.given.items():
                layout = layout_of(self.sample.upstream.layout, values.shape)
                stored = self.script.laid_out(f"t[{UPSTREAM_PREFIX + key.path!r}]", values, layout)
                self.add(f"    {key.path!r}: {stored},")
            self.add("}")

    def define_functions(self, sample: Sample, suffix: str = "") -> None:
        """`place` and `call`, with that suffix, for a sample that has other sizes and the same module."""
        self._define_place(sample, suffix)
        self._define_call(sample, suffix)

    def _define_place(self, sample: Sample, suffix: str) -> None:
        check = self.script.check
        widened = self.op.in_tested_dtype(sample, torch_dtype(check.dtype)) if check.traits.mixes_precision else []
        self.add("", "", f"def place{suffix}(t, gradients={sample.signature.gradients}):", "    inputs = {")
        for name, values in sample.tensors.items():
            copy = f"t[{name!r}].float()" if name in widened else f"t[{name!r}].clone()"
            self.add(f"        {name!r}: {self.script.laid_out(copy, values, sample.layouts.get(name))},")
        self.add(
            "    }", "    return {name: x.requires_grad_(name in gradients) for name, x in inputs.items()}", "", ""
        )

    def _define_call(self, sample: Sample, suffix: str) -> None:
        script, signature, first = self.script, sample.signature, len(self.script.lines)
        write_call(script, self.subject, sample)
        if suffix:
            del script.lines[first:-1]
        start = len(script.lines) - 1
        if written := [name for name in signature.writable if name in signature.gradients]:
            # Autograd forbids writing to a leaf.
            script.lines.insert(start, f"t = t | {{name: t[name].clone() for name in {written}}}")
        outputs = [f"{name!r}: {output_expression(script, sample, name)}" for name in self._output_names()]
        body = "\n".join([*script.lines[start:], f"return {{{', '.join(outputs)}}}"])
        script.lines[start:] = ["", "", f"def call{suffix}(t):", textwrap.indent(body, "    "), ""]

    def _output_names(self) -> list[str]:
        """The result has one row for the later tensors of a long list, so those come from the sample."""
        gradients = set(map(str, gradient_keys(self.sample, ())))
        names = [row.name for row in self.script.result.outputs if row.name not in gradients]
        names += [key.path for key in self.sample.upstream.given]
        if self.output is not None and not self.output.is_gradient and self.output.path not in self.sample.tensors:
            names.append(self.output.path)
        return [name for name in dict.fromkeys(names) if not name.endswith("+")]

    def assert_element(self, got: str) -> None:
        """Ends the script with the test of the failure's worst element. `got` is an expression for its tensor."""
        failure = self.script.failure
        if failure.index is None or failure.want is None:
            self.add(f"print({got})")
            return
        element = f"{got}[{tuple(failure.index)}].item()"
        is_right = "got != got" if failure.want != failure.want else "got == want or abs(got - want) <= allowed"
        self.add(f"got, want, allowed = {element}, {failure.want!r}, {failure.allowed or 0!r}")
        self.add(f'assert {is_right}, f"got {{got}}, want {{want}} +- {{allowed}}"')
