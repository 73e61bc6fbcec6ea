"""The end of a `repro.py` whose failing output is packed, or has a scale for each block."""

from ...checks.op.encodings import SCALES
from ...numerics.formats import torch_dtype
from ...numerics.packing import VALUES
from ...plan.check import OutputKey, result_names
from ...spec.quantisation import Quantisation
from .script import Script


def assert_quantised(script: Script, output: OutputKey) -> None:
    """`result` holds what the subject has returned."""
    name, add = output.path.removesuffix(SCALES), script.lines.append
    how = script.check.output(output).quantisation
    assert how is not None
    _take_parts(script, name, how)
    if how.is_packed:
        add("if elements.dtype != torch.int8:")
        add("    codes = torch.stack([elements.view(torch.uint8) & 15, elements.view(torch.uint8) >> 4], -1)")
        add(f"    elements = torch.tensor({list(VALUES[how.elements])})[codes.flatten(-2).long().cpu()]")
    if how.scale in ("e8m0", "e4m3fn"):
        add(f"scales = scales.view({torch_dtype(how.scale)}) if scales.dtype == torch.uint8 else scales")
    if script.failure.index is None or not how.block:
        script.assert_right("elements" if name == output.path else "scales")
        return
    add(f"block = [1] * (elements.dim() - {len(how.block)}) + {list(how.block)}")
    add("block = [size if length == -1 else length for size, length in zip(elements.shape, block)]")
    add("scales = scales.cpu().double().reshape([-(-size // length) for size, length in zip(elements.shape, block)])")
    if name != output.path:
        script.assert_right("scales")
        return
    add("for dim, length in enumerate(block):")
    add("    scales = scales.repeat_interleave(length, dim).narrow(dim, 0, elements.shape[dim])")
    add("dequantised = elements.cpu().double() * scales")
    script.assert_right("dequantised")


def _take_parts(script: Script, name: str, how: Quantisation) -> None:
    settings, add = script.check.settings, script.lines.append
    names = result_names(settings)
    target = "elements, scales" if how.block else "elements"
    top, *rest = name.split(".")
    inner = "".join(f"[{int(key) if key.isdecimal() else key!r}]" for key in rest)
    add("if not isinstance(result, (tuple, list, torch.Tensor)):")
    add(f"    {target} = (result if isinstance(result, dict) else vars(result))[{top!r}]{inner}")
    if len(names) < 2:
        add(f"else:\n    {target} = result{inner}")
        return
    position = names.index(top)
    add(f"elif len(result) == {len(names)}:\n    {target} = result[{position}]{inner}")
    # Each pair before it has taken two places.
    start = position + sum(
        bool((other := settings.outputs[one].quantisation) and other.block) for one in names[:position]
    )
    add(f"else:\n    {target} = result[{f'{start}:{start + 2}' if how.block else start}]")
