"""Which default samples and probes a check runs.

A recording stores its protocol, and is verified by that one. So the defaults can grow, and no recording goes stale.
"""

from collections.abc import Iterable

from ..results.recording import LATEST_PROTOCOL
from ..results.records import Record
from ..spec.layouts import LAYOUTS
from ..spec.suites import SUITES
from ..spec.vocabulary import reaches
from .scenarios import SCENARIOS

_SIZES = {"quick": (7, 130), "standard": (1, 2, 7, 16, 67, 130, 4099), "full": (1, 2, 7, 16, 67, 130, 4099, 70001)}
_MAX_ELEMENTS = {"quick": 2**20, "standard": 2**20, "full": 2**24}
_MAX_STEPS = {"quick": 2**12, "standard": 2**12, "full": 2**16}
_DISPATCH_SIZES = {
    "quick": (),
    "standard": (257, 513, 1024, 2049),
    "full": tuple(sorted({2**power + step for power in range(2, 14) for step in (-1, 0, 1)})),
}
_PAIRED_SIZES = {"quick": (), "standard": (131,), "full": (131, 256, 515)}


class CheckProtocol(Record):
    # It rises only when the same lists give other samples than before, and `Schedule` then keeps the earlier way.
    number: int
    sizes: tuple[int, ...]
    max_elements: int  # of any tensor of the reference
    suites: tuple[str, ...]
    layouts: tuple[str, ...]
    upstream_layouts: tuple[str, ...]
    probes: tuple[str, ...]  # of ops
    scenarios: tuple[str, ...]  # of optimizers, beside the main one
    max_memory: int = 2**63  # in bytes; it decides which samples are judged by their rows
    dispatch_sizes: tuple[int, ...] = ()  # each free size takes these too, with one suite
    paired_sizes: tuple[int, ...] = ()  # any two free sizes take about these together, with one suite
    takes_turns: bool = False  # whether the other suites and layouts take turns at those two kinds of point
    max_steps: int = 2**63  # of the reference, at a size that gets the suites of unusual values


def latest_protocol(depth: str, probes: Iterable[str], max_memory: int) -> CheckProtocol:
    return CheckProtocol(
        number=LATEST_PROTOCOL,
        sizes=_SIZES[depth],
        max_elements=_MAX_ELEMENTS[depth],
        suites=tuple(name for name, suite in SUITES.items() if reaches(depth, suite.depth)),
        layouts=tuple(name for name, kind in LAYOUTS.items() if reaches(depth, kind.depth)),
        upstream_layouts=tuple(name for name, kind in LAYOUTS.items() if kind.upstream),
        probes=tuple(probes),
        scenarios=tuple(SCENARIOS),
        max_memory=max_memory,
        dispatch_sizes=_DISPATCH_SIZES[depth],
        paired_sizes=_PAIRED_SIZES[depth],
        takes_turns=depth == "full",
        max_steps=_MAX_STEPS[depth],
    )


def first_protocol(depth: str) -> CheckProtocol:
    """What recordings that store no protocol were made with. It must never change."""
    sizes: tuple[int, ...] = (7, 130)
    suites: tuple[str, ...] = ("normal", "positive")
    layouts: tuple[str, ...] = ("contiguous", "transposed")
    if depth != "quick":
        sizes = (1, 2, 7, 16, 67, 130, 4099)
        suites += ("offset", "tiny", "large", "wide", "constant", "zeros")
        layouts += ("strided", "shifted", "expanded", "channels_last")
    if depth == "full":
        sizes += (70001,)
        suites += ("extreme", "nonfinite")
    scenarios = "no_decay spike zeros missing_gradients groups mixed_dtypes lr_change ranks closure layouts resume"
    return CheckProtocol(
        number=1,
        sizes=sizes,
        max_elements=2**24 if depth == "full" else 2**20,
        suites=suites,
        layouts=layouts,
        upstream_layouts=("transposed", "expanded"),
        probes=("repeat", "nonfinite_gradient"),
        scenarios=tuple(scenarios.split()),
    )
