"""Leaves out the long default sizes at which an interpreted Triton kernel would take minutes."""

from collections.abc import Iterable, Iterator

from ...inputs.sample import Sample
from ..common.execute import Context

# More than one tile of 128. Sizes up to this one always run.
_ALWAYS = 131
# The function calls in one launch, which take about half a second. They are counted, so all machines choose alike.
_MOST_STEPS = 5000


def within_reach(samples: Iterable[Sample], context: Context) -> Iterator[Sample]:
    """Each sample has run by the time that the next one is asked for. A recording must hold them all."""
    record, how = context.stages.interpretation, context.how
    is_recorded = how.record_to is not None or how.recorded is not None
    steps: dict[str, dict[int, int]] = {}  # for each free size, at each of its values so far
    for sample in samples:
        if (name := sample.where.focus) is None or is_recorded:
            yield sample
            continue
        size, known = sample.names[name], steps.setdefault(name, {})
        if size > _ALWAYS and _expected_steps(known, size) > _MOST_STEPS:
            context.builder.note(
                f"the longest values of {name} were left out, since the interpreter would be too slow; "
                "to run one, name it in sweep"
            )
            continue
        record.most_steps = 0
        yield sample
        known[size] = record.most_steps


def _expected_steps(known: dict[int, int], size: int) -> float:
    """On the line through the shortest and the longest size so far."""
    if len(known) < 2:
        return 0
    short, long = min(known), max(known)
    return known[long] + (known[long] - known[short]) * (size - long) / (long - short)
