"""A verdict on values, references and bounds that a test states, with no oracle behind them."""

from types import SimpleNamespace

import torch

from harness.numerics.pieces import Extent
from harness.oracle.findings import Findings
from harness.oracle.spread import Spread
from harness.spec.parts import Tolerance
from harness.verdict.judge import judge

FLAGS = {"tf32": False, "special": False, "is_deep": False, "is_rough": False, "wraps_integers": False}
FLAGS |= {"spreads_nan": True, "rounds_coarsely": True, "input_elements": 100, "affords_ensemble": True}
FLAGS |= {"has_picked_jumps": False, "may_select_others": False}


def flat(values, dtype=torch.float64):
    return torch.as_tensor(values, dtype=dtype).flatten()


def signs(count):
    return 1 - 2 * (torch.arange(count, dtype=torch.float64) % 2)


def expectation(want, bound=0.0, *, bounds=None, tested=torch.float16, sigma=None, kernels=3, findings=None, **flags):
    """`bounds` holds those that differ from `bound`. With a `sigma`, the emulated kernels are all that far off."""
    reference, by_level = flat(want), bounds or {}
    expected = SimpleNamespace(
        **FLAGS | flags,
        dtype=tested,
        findings=Findings(**findings or {}),
        values={"out": reference},
        extent=lambda key: Extent.of(reference),
        bound=lambda key, level: flat(by_level.get(level, bound), torch.float32).expand_as(reference).clone(),
        bound_dtype=torch.float32,
        can_spare_fp32=lambda key: False,
        may_be_nearly_exact=False,
        excess_of_chunks=1.0,
        thorough_for=lambda level: expected,
        spreads={},
        slopes=lambda key: None,
    )
    if sigma is not None:
        errors = [flat(sigma) * signs(len(reference)) * sign for sign in signs(kernels)]
        expected.spreads["out"] = Spread(reference, errors, torch.zeros_like(reference), None)
    return expected


def verdict(got, want, bound=0.0, *, dtype=torch.float16, tolerance=None, promise="fp32", other=None, **keys):
    """The other keys are those of `judge` and of `expectation`."""
    manner = {name: keys.pop(name) for name in ("gradient", "bias", "stochastic") if name in keys}
    keys.setdefault("tested", dtype if dtype.is_floating_point else torch.float16)
    expected = expectation(want, bound, **keys)
    if not dtype.is_floating_point:
        expected.outputs = {"out": flat(want, torch.int64)}
    other = None if other is None else flat(other, dtype)
    return judge(flat(got, dtype), "out", expected, tolerance or Tolerance(), promise, other=other, **manner)
