"""A caller's own upstream gradient may hide a backward: with all ones, a softmax's gradient is zero."""

from dataclasses import replace

from torch import Tensor

from ...inputs.sample import Sample, Upstream
from ...inputs.upstream import upstream_for
from ...numerics.formats import widened
from ...plan.check import gradient_key
from ..common.execute import Context
from .losses import of_all_rows
from .memory import run_plainly
from .reference import OpExpectation, OpReference

# Of the gradient under a drawn upstream gradient of the same size. A norm's eps leaves a little of what would cancel.
_VANISHES = 1e-4


def doubt_upstream(context: Context, reference: OpReference, sample: Sample, expected: OpExpectation) -> None:
    """A gradient that is zero under any upstream gradient, as that of a bias before a norm is, raises no doubt."""
    if sample.upstream.own is None or not expected.upstream:
        return
    plain = run_plainly(reference, sample, context.protocol.max_memory).with_mutated()
    if (rows := sample.rows) is not None:
        for name, loss in rows.losses.items():
            plain.outputs[name] = of_all_rows(plain.outputs[name], loss, rows.cut.length)
    outputs = {key: expected.outputs[key] for key in expected.upstream if key.path in plain.outputs}
    drawn = upstream_for(context.check, replace(sample, upstream=Upstream("normal")), outputs)
    largest = max(map(_peak, expected.upstream.values())) or 1.0
    scaled = {}
    for key, values in drawn.items():
        scaled[key.path] = widened(values, values.device) * (_peak(expected.upstream[key]) or largest)
    hidden = []
    for name, usual in plain.gradients(scaled).items():
        key = gradient_key(name, expected.forward)
        if _peak(expected.outputs[key]) < _VANISHES * _peak(usual):
            hidden.append(str(key))
    if hidden:
        context.builder.cannot_pass(
            f"the given upstream gradient makes {', '.join(hidden)} zero, so a wrong backward would pass; "
            "give another, or leave that input out with grad"
        )


def _peak(values: Tensor) -> float:
    return float(widened(values, values.device).abs().max()) if values.numel() else 0.0
