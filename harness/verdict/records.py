"""What judging one output of one sample gives."""

from dataclasses import dataclass, field
from functools import cached_property, partial

from ..oracle.expectation import Expectation, Key
from . import means
from .limits import Derived, Limit
from .misses import Miss
from .profile import Distances, Figures, Profile, figures
from .statistics import Evidence

# Among a million elements, a lone emulated kernel is nearly right in some by chance, and their bound is too tight.
_NEAR_MISS = 2.0


@dataclass
class Details:
    """What else can be said of an output. Each takes another look at it, so it is worked out when first asked for."""

    limit: Limit  # what it was held to
    widest: Derived  # the last bound that was tried for its grade
    has_shares: bool = False
    input_elements: int = 0
    bias_test: means.BiasTest | None = None

    def release(self, expected: Expectation[Key], key: Key) -> None:
        """Lets go of the expectation's tensors, and asks it for them again if they are needed."""
        # It takes only a few elements, and the status needs it anyway.
        self.bias, self.bias_test = self.bias, None
        self.limit.output.release(lambda: expected.values[key])
        for limit in (self.limit, self.widest):
            if isinstance(limit, Derived):
                limit.release(partial(expected.bound, key))

    @cached_property
    def figures(self) -> Figures:
        return figures(self.limit, self.widest)

    @cached_property
    def is_blind(self) -> bool:
        return self.limit.is_blind()

    @cached_property
    def shares(self) -> means.Shares | None:
        if not self.has_shares or not isinstance(self.limit, Derived):
            return None
        return means.shares_of(self.limit, self.input_elements)

    @cached_property
    def bias(self) -> means.Bias | None:
        return None if self.bias_test is None else means.bias_of(self.limit.output, self.bias_test)


@dataclass
class Verdict:
    dtype: str
    grade: str
    ratio: float
    level: str  # the bound that `ratio` refers to
    elements: int
    verified: int  # at so many of them a wrong value would have failed
    details: Details | None = None  # indices have none
    misses: list[Miss] = field(default_factory=list)
    evidence: Evidence | None = None  # if it was also compared with the ensemble
    doubt: str = ""  # why it is no pass, though it has no misses
    is_over_ceiling: bool = False  # it misses where its bound, and so that of its control, says nothing
    is_repeat: bool = False  # an earlier sample had these very bits, and their bias counts once

    @property
    def is_clear_pass(self) -> bool:
        """Any other verdict on a rough expectation must be made again on its thorough twin."""
        return not self.misses and (self.evidence is None or self.evidence.is_clearly_fine)

    @property
    def is_nearly_clear(self) -> bool:
        """Whether its doubt is of a kind that a lone emulated kernel often causes, and a few more mostly settle."""
        if self.misses:
            return self.level == "low" and self.ratio <= _NEAR_MISS
        return self.evidence is not None and self.evidence.is_nearly_fine and not self.evidence.is_clearly_fine

    @property
    def verified_share(self) -> float:
        return self.verified / self.elements if self.elements else 0.0

    @property
    def distances(self) -> Distances:
        return Distances() if self.details is None else self.details.figures.distances

    @property
    def profile(self) -> Profile | None:
        return None if self.details is None else self.details.figures.profile

    @property
    def shares(self) -> means.Shares | None:
        return None if self.details is None else self.details.shares

    @property
    def bias(self) -> means.Bias | None:
        return None if self.details is None or self.is_repeat else self.details.bias
