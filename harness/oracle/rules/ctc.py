"""Connectionist temporal classification (Graves et al. 2006), which is a running log-sum-exp over time."""

from torch import Tensor

from ..call import Call, Errors
from ..roundoff import drift_of_sum
from .registry import rule


def _error_of_logarithms(call: Call, loss: Tensor) -> Tensor:
    """For each sequence. A step adds an absolute error, and later steps never magnify it."""
    log_probs, roundoff = call.named["log_probs"], call.roundoff
    steps = log_probs.shape[0]
    own = (loss.abs() + 1) * (roundoff.u * (2 + drift_of_sum(steps)) + roundoff.us)
    error: Tensor = own + call.shadow.wide(log_probs).amax(-1).sum(0)
    return error


@rule("_ctc_loss")
def loss(call: Call) -> Errors:
    """Its second result is scratch, which only its own backward reads."""
    return [_error_of_logarithms(call, call.out)]


@rule("_ctc_loss_backward")
def gradient(call: Call) -> Errors:
    """It is `upstream * (probability - posterior)`, and the posterior is the exponential of three such logarithms."""
    named, wide = call.named, call.shadow.wide
    upstream, probability = named["grad"].unsqueeze(-1), named["log_probs"].exp()
    (difference,) = call.rerun(grad=named["grad"].new_ones(named["grad"].shape))
    posterior = (probability - difference).abs()
    moved = 3 * _error_of_logarithms(call, named["neg_log_likelihood"]).unsqueeze(-1)
    error = posterior * moved.expm1() + probability * (wide(named["log_probs"]).expm1() + 2 * call.roundoff.u)
    # Past a sequence's end, and for a loss that is zeroed, no step is taken.
    error.masked_fill_((difference == 0).all(-1, keepdim=True), 0.0)
    inherited = difference.abs() * wide(named["grad"]).unsqueeze(-1)
    return [error * upstream.abs() + inherited + call.roundoff.local(call.out, 1)]
