"""The record of a test suite's audit, and the contents of `audit.json`."""

from pathlib import Path

from pydantic import Field

from ..errors import CaseError, Problem
from ..spec.case import display_path
from .records import Pair, Record
from .run import read_json, validated

FORMAT = 1
AUDIT = "audit.json"
# Of its tolerance. The largest of many errors can differ by a factor of two between seeds.
NEAR_LIMIT = 0.5


class Place(Record):
    file: str
    line: int
    scope: str  # the function that it is in
    text: str
    label: str  # it stays the same when lines move or a tolerance changes


class Site(Record):
    """The comparisons of one call site in one dtype. Each figure is the worst of them."""

    places: list[Place] = Field(min_length=1)  # from the test's line, through its helpers, to the comparison
    function: str
    dtype: str
    test: str  # in which it was weakest
    rtol: float
    atol: float
    error: float  # the largest absolute difference
    used: float  # the largest share of its tolerance that an element took
    catches: float | None  # the smallest uniform relative error that fails; None without a value to be relative to
    fewest_elements: int = 0
    tighter: Pair | None = None
    replacement: str = ""

    comparisons: int
    # How many of them were like this:
    unmeasured: int = 0
    failed: int = 0
    discarded: int = 0
    same_tensor: int = 0
    zeros_pass: int = 0
    against_zeros: int = 0
    without_values: int = 0

    @property
    def key(self) -> tuple[str, ...]:
        """What matches it with a site of another run."""
        return (*(f"{place.file} {place.scope} {place.label}" for place in self.places), self.dtype)

    @property
    def measured(self) -> int:
        return self.comparisons - self.unmeasured

    @property
    def cannot_fail(self) -> bool:
        """Whether that holds for every comparison that has values to compare."""
        with_scale = self.measured - self.without_values - self.against_zeros
        is_blind = 0 < with_scale <= self.zeros_pass or 0 < self.measured - self.without_values <= self.same_tensor
        return bool(self.discarded) or (is_blind and not self.failed)

    @property
    def is_partly_blind(self) -> bool:
        return not self.cannot_fail and bool(self.zeros_pass or self.same_tensor)

    @property
    def is_near_limit(self) -> bool:
        return self.used > NEAR_LIMIT and not (self.failed or self.discarded)


class Audit(Record):
    format: int = FORMAT
    problems: list[str] = Field(default_factory=list)  # faults of the audit itself, for which it missed a comparison
    sites: list[Site] = Field(default_factory=list)


def audit_text(audit: Audit) -> str:
    """One line for each site, so that grep and diff work on it."""
    head = audit.model_copy(update={"sites": []}).to_json().removesuffix("]}")
    return head + ",".join(f"\n{site.to_json()}" for site in audit.sites) + "\n]}\n"


def read_audit(path: Path) -> Audit:
    data = read_json(path, FORMAT)
    if "sites" not in data:
        raise CaseError([Problem(f"this is not an {AUDIT}: it has no sites", file=display_path(path))])
    return validated(Audit, data, path)
