"""The scripts for a subject that reads or writes memory that it should not."""

from ....checks.op.dependence import Dependence
from ....checks.op.padding import Padding
from ....checks.op.reference import OpExpectation, OpReference
from ....checks.op.separation import separations
from ....plan.check import output_key
from ....subjects.far_run import FAR, far_strides, span
from ....subjects.fences import CANARY, MARGIN
from .base import ProbeScript

_FENCES = f'''
class Fences(TorchDispatchMode):
    """Moves each new tensor between two runs of canaries."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {{}}))
        if isinstance(out, torch.Tensor) and op._schema.returns[0].alias_info is None and out.numel():
            size = out.untyped_storage().nbytes()
            memory = torch.full([size + {2 * MARGIN}], {CANARY}, dtype=torch.uint8, device=out.device)
            inside = memory.untyped_storage()[{MARGIN} : {MARGIN} + size].copy_(out.untyped_storage())
            fenced.append((list(out.shape), memory))
            return out.new_empty(0).set_(inside, out.storage_offset(), out.shape, out.stride())
        return out


fenced, inputs = [], place(t)
with Fences():'''


def canaries(repro: ProbeScript) -> None:
    has_backward = bool(repro.sample.upstream.given)
    repro.begin(has_backward=has_backward)
    repro.add("from torch.utils._python_dispatch import TorchDispatchMode", "", _FENCES)
    repro.add("    backward(inputs, call(inputs), upstream)" if has_backward else "    call(inputs)")
    repro.add(
        "for shape, memory in fenced:",
        f"    canaries = torch.cat([memory[:{MARGIN}], memory[-{MARGIN}:]])",
        f'    assert (canaries == {CANARY}).all(), f"it wrote outside a tensor of shape {{shape}}"',
    )


def unused_elements(repro: ProbeScript) -> None:
    names, masks = repro.script.failure.setup["inputs"], Padding(_dependence(repro)).candidates()
    repro.tensors |= {f"unused/{name}": masks[name] for name in names}
    _begin(repro)
    repro.add("# No output depends on these elements.")
    for name in names:
        repro.add(f"t[{name!r}] = t[{name!r}].double().masked_fill(t['unused/{name}'], nan).to(t[{name!r}].dtype)")
    repro.add("inputs = place(t)")
    _end(repro)


def leaks(repro: ProbeScript) -> None:
    corner = repro.script.failure.setup["corner"]
    (separation,) = [one for one in separations(repro.script.check, _dependence(repro)) if one.corner == corner]
    repro.tensors |= {f"changed/{name}": separation.sample.tensors[name] for name in separation.changed}
    _begin(repro)
    assert repro.output is not None
    element = f"call(place(t))[{repro.output.path!r}][{tuple(repro.script.failure.index or ())}].item()"
    repro.add(f'print("before the change:", {element})', "# The reference gives the same for that element on these.")
    repro.add(f"inputs = place(t | {{name: t['changed/' + name] for name in {separation.changed}}})")
    _end(repro)


def far_offsets(repro: ProbeScript) -> None:
    name, device = repro.script.failure.setup["input"], repro.script.check.device
    shape = list(repro.sample.tensors[name].shape)
    strides = far_strides(shape) or []
    _begin(repro)
    repro.add("inputs = place(t)", f"near = inputs[{name!r}]", f"size = {FAR + span(shape, strides)} * near.itemsize")
    if device == "cpu":
        repro.script.imports |= {"import mmap", "import sys"}
        repro.add(
            "# This memory is never touched, and Linux is told not to reserve it.",
            "flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (0x4000 if sys.platform == 'linux' else 0)",
            "memory = torch.frombuffer(mmap.mmap(-1, size, flags=flags), dtype=torch.uint8).untyped_storage()",
        )
    else:
        repro.add(f"memory = torch.UntypedStorage(size, device={device!r})")
    repro.add(
        f"far = near.new_empty(0).set_(memory[{FAR} * near.itemsize :], 0, {shape}, {strides})",
        f"inputs[{name!r}] = far.copy_(near)",
    )
    _end(repro)


def _dependence(repro: ProbeScript) -> Dependence:
    script, sample = repro.script, repro.sample
    returned = [output_key(summary.name) for summary in script.result.outputs]
    expected = OpExpectation(script.check, OpReference(repro.op), sample, returned, sample.upstream.given)
    return Dependence(sample, expected)


def _begin(repro: ProbeScript) -> None:
    repro.begin(has_backward=repro.output is not None and repro.output.is_gradient)


def _end(repro: ProbeScript) -> None:
    """Runs the subject on `inputs`, and tests the element that fails."""
    assert repro.output is not None
    repro.add("outputs = call(inputs)")
    results = "backward(inputs, outputs, upstream)" if repro.output.is_gradient else "outputs"
    repro.assert_element(f"{results}[{repro.output.path!r}]")
