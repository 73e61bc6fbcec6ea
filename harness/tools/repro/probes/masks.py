"""The `repro.py` of a fault in a dropout. It reads the mask from inputs that show it, so it needs no seed."""

import math
from collections.abc import Mapping
from typing import Any, cast

import torch

from ....checks.op.calling import Caller
from ....checks.op.masks.diagnosis import BACKWARD_MASK, SCALE
from ....checks.op.masks.model import MaskedReference
from ....checks.op.masks.recovery import seed_of
from ....checks.op.masks.showings import Showing, showings_of, upstreams_for
from ....checks.op.masks.statistics import passing_rates
from ....checks.op.masks.windows import Window, windows_of
from ....checks.op.probes.masks import LATER_MASK, RATE, REPEATED, SAME_CALLS
from ....checks.op.reference import OpReference
from ....inputs.sample import Sample
from ....numerics.formats import Format, torch_dtype
from ....plan.check import output_key
from .base import ProbeScript

_READ = '''
def read(got):
    """The mask, from a result that shows it: 1 where an element is kept, 0 where it is dropped, and else NaN."""
    shows, kept = t["mask/shows"], (got.flatten().double() - t["mask/if_dropped"]).abs() > t["mask/limit"]
    mask = torch.full([{elements}], nan, device=got.device)
    mask[t["mask/index"][shows]] = kept[shows].float()
    return mask.view({shape})

'''


class _Code(str):
    __repr__ = str.__str__


class _Reseeded:
    """Writes each seed argument so that it follows the script's `change`."""

    def __init__(self, subject: Caller) -> None:
        self._subject = subject

    def __getattr__(self, name: str) -> Any:
        return getattr(self._subject, name)

    def arguments(self, sample: Sample, inputs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = self._subject.arguments(sample, inputs)
        for at, default in self._subject.seeds(sample).items():
            if isinstance(at, int):
                args[at] = _Code(f"{args[at]!r} ^ change")
            else:
                kwargs[at] = _Code(f"{kwargs.get(at, default)!r} ^ change")
        return args, kwargs


def _model(repro: ProbeScript) -> MaskedReference:
    script = repro.script
    returned = [output_key(summary.name) for summary in script.result.outputs]
    return MaskedReference(script.check, OpReference(repro.op), repro.sample, returned)


def _showing(repro: ProbeScript, model: MaskedReference) -> Showing | None:
    site = repro.script.failure.setup.get("site", 0)
    showings = showings_of(model, repro.sample, torch_dtype(repro.script.check.dtype))
    return next((showing for showing in showings if showing.windows[0].site == site), None)


def _begin(repro: ProbeScript, model: MaskedReference, showing: Showing) -> None:
    """Defines `read`, and `run()` for the outputs and gradients by name on the inputs that show the mask."""
    window, dtype = showing.windows[0], torch_dtype(repro.script.check.dtype)
    limit = window.limit if window.is_exact else torch.zeros_like(window.if_dropped)
    shows = window.seen(window.if_dropped, dtype)[1]
    stored = {"index": window.index, "if_dropped": window.if_dropped, "limit": limit, "shows": shows}
    repro.tensors |= {f"mask/{name}": values for name, values in stored.items()}
    repro.tensors |= {f"shown/{name}": values for name, values in showing.sample.tensors.items()}
    repro.tensors |= {f"shown upstream/{key}": values for key, values in showing.upstream.items()}
    repro.begin(has_backward=bool(showing.upstream))
    shape = model.shapes[window.site]
    repro.add(_READ.format(elements=math.prod(shape), shape=list(shape)), "def run():")
    repro.add(f"    inputs = place({{name: t['shown/' + name] for name in {list(showing.sample.tensors)}}})")
    repro.add("    results = call(inputs)")
    if showing.upstream:
        upstream = ", ".join(f"{key.path!r}: t['shown upstream/{key}']" for key in showing.upstream)
        repro.add(f"    grads = backward(inputs, results, {{{upstream}}})")
        repro.add("    results |= {'grad.' + name: grad for name, grad in grads.items()}")
    repro.add("    return {name: values.detach() for name, values in results.items()}", "", "")


def _calls(repro: ProbeScript) -> bool:
    """Defines `masks`, those of several calls in a stack. False if no result shows them."""
    model = _model(repro)
    if (showing := _showing(repro, model)) is None:
        repro.begin()
        repro.add('raise SystemExit("no result shows this mask; harness replay watches torch draw it")')
        return False
    repro.subject = cast(Caller, _Reseeded(repro.subject))
    _begin(repro, model, showing)
    count = min(max(2, 2**15 // max(1, model.elements)), 128)
    repro.add("masks = []", f"for number in range({count}):", "    change = number * 1013904223 % (2**31 - 1)")
    repro.add(f"    masks.append(read(run()[{str(showing.windows[0].key)!r}]))", "masks = torch.stack(masks)")
    return True


def _rate(repro: ProbeScript) -> None:
    if _calls(repro):
        setup = repro.script.failure.setup
        low, high = passing_rates(setup["trials"], setup["rate"])
        repro.add("rate = 1 - masks.nanmean().item()")
        repro.add(f'assert {low} <= rate <= {high}, f"it drops {{rate:.1%}}, not {setup["rate"]:.1%}"')


def _assert_independent(repro: ProbeScript, masks: str, dim: int, period: int, what: str) -> None:
    repro.add(f"lines = {masks}.movedim({dim}, 0)", f"first, second = lines[:-{period}], lines[{period}:]")
    repro.add("rare = (masks.nanmean() < 0.5).float()")
    repro.add("again = (second[(first == rare) & ~second.isnan()] == rare).float().mean().item()")
    repro.add(f'assert again < 0.7, f"{{again:.0%}} of the mask recurs {what}"')


def _same_calls(repro: ProbeScript) -> None:
    if _calls(repro):
        _assert_independent(repro, "masks", 0, 1, "in the next call")


def _repeated(repro: ProbeScript) -> None:
    if _calls(repro):
        dim, period = (repro.script.failure.setup[name] for name in ("dim", "period"))
        if dim is None:
            _assert_independent(repro, "masks.flatten(1)", 1, period, f"{period} elements on")
        else:
            _assert_independent(repro, "masks", dim + 1, period, f"{period} further along dimension {dim}")


def _values(repro: ProbeScript) -> None:
    """Holds an output or a gradient to the mask that an output of the same call shows."""
    model, script = _model(repro), repro.script
    showing = _showing(repro, model)
    found = None if showing is None or showing.upstream else _held_to(repro, model, showing)
    if found is None:
        return _with_seed(repro)
    showing, window = found
    stored = {"index": window.index, "if_dropped": window.if_dropped, "if_kept": window.if_kept}
    repro.tensors |= {f"want/{name}": values for name, values in stored.items()}
    _begin(repro, model, showing)
    share = max(2 * Format.of(torch_dtype(script.check.dtype)).eps, 1e-5)
    return repro.add(
        "results = run()",
        f"kept = read(results[{str(showing.windows[0].key)!r}]).flatten()[t['want/index']]",
        "want = t['want/if_dropped'].lerp(t['want/if_kept'], kept.double())",
        f"got = results[{str(window.key)!r}].flatten().double()",
        f"wrong = (got - want).abs() > {share:.3g} * (want.abs() + t['want/if_kept'].abs().mean())",
        f'assert not wrong.any(), f"{window.key} is {{got[wrong][0]:.4g}}, and {{want[wrong][0]:.4g}} under the mask"',
    )


def _held_to(repro: ProbeScript, model: MaskedReference, showing: Showing) -> tuple[Showing, Window] | None:
    if repro.output is None or not repro.output.is_gradient:
        return showing, showing.windows[0]
    for upstream in upstreams_for(model, torch_dtype(repro.script.check.dtype)):
        for window in windows_of(model, showing.sample, showing.windows[0].site, upstream):
            if window.is_exact and window.key == repro.output:
                return Showing(showing.sample, upstream, showing.windows), window
    return None


def _with_seed(repro: ProbeScript) -> None:
    repro.script.seed = seed_of(repro.script.check, repro.sample)
    is_gradient = repro.output is not None and repro.output.is_gradient
    repro.begin(has_backward=is_gradient)
    repro.add("inputs = place(t)", "outputs = call(inputs)")
    path = None if repro.output is None else repro.output.path
    repro.assert_element(f"backward(inputs, outputs, upstream)[{path!r}]" if is_gradient else f"outputs[{path!r}]")


def _later_mask(repro: ProbeScript) -> None:
    """It compares a backward that follows its forward with one that does not, so any mask serves."""
    repro.subject = cast(Caller, _Reseeded(repro.subject))
    repro.begin(has_backward=True)
    gradient = f"backward(inputs, outputs, upstream, retain_graph=True)[{repro.output and repro.output.path!r}]"
    repro.add("inputs, change = place(t), 0", "outputs = call(inputs)", f"before = {gradient}.double()")
    repro.add("change = 1013904223", "call(place(t))", f"after = {gradient}.double()")
    repro.add('assert (after - before).norm() <= 0.02 * before.norm(), "a later forward changed the gradient"')


MASK_WRITERS = {
    LATER_MASK: _later_mask,
    RATE: _rate,
    SAME_CALLS: _same_calls,
    REPEATED: _repeated,
    SCALE: _values,
    BACKWARD_MASK: _values,
}
