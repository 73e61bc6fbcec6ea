"""What the failing samples have in common."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

_SIGNS = {1: "always too large in magnitude", -1: "always too small in magnitude"}


def pattern(
    failing: Sequence[Mapping[str, Any]], ran: Sequence[Mapping[str, Any]], free: Collection[str], signs: set[int]
) -> str:
    """A statement that holds for every failing sample, and not for every sample that ran."""
    failing, ran = ([sample for sample in samples if "example" not in sample] for samples in (failing, ran))
    if not failing:
        return ""
    found, pinned = [], []
    for name in dict.fromkeys(name for sample in ran for name in sample.get("sizes", {})):
        bad, every = ([sample.get("sizes", {}).get(name) for sample in samples] for samples in (failing, ran))
        if name in free:
            found.append(_threshold(name, bad, every))
        else:
            pinned.append(_subset(f"where {name} is", bad, every))
    # The names in a row of the sweep go together, so one of them says it all.
    found.append(min(filter(None, pinned), key=len, default=""))
    is_special = all(sample.get("scenario", "main") != "main" for sample in failing)
    for key in ("scenario", "layout") if is_special else ("values", "layout"):
        bad, every = ([sample.get(key) for sample in samples] for samples in (failing, ran))
        found.append("" if "contiguous" in bad else _subset(f"with {key}", bad, every))
    if all("dtype" in sample for sample in failing):
        found.append(f"in the group's {failing[0]['dtype']} parameter")
    if all("numel" in sample for sample in failing) and not is_special:
        bad_sizes, sizes = ({sample["numel"] for sample in samples if "numel" in sample} for samples in (failing, ran))
        if min(sizes) < min(bad_sizes) and bad_sizes == {size for size in sizes if size >= min(bad_sizes)}:
            found.append(f"where numel >= {min(bad_sizes)}")
        if all(sample["amplified"] for sample in failing):
            found.append("with amplified hyper-parameters")
    scope = " and ".join(filter(None, found)).replace("and where ", "and ").replace("and with ", "and ")
    direction = _SIGNS.get(next(iter(signs))) if len(signs) == 1 else None
    return "; ".join(filter(None, (scope and f"fails only {scope}", direction)))


def _threshold(name: str, bad: list[Any], every: list[Any]) -> str:
    if None in bad:
        return ""
    # Most samples hold a size at its short value, and a threshold there would say nothing.
    usual = Counter(size for size in every if size is not None).most_common(1)[0][0]
    if min(bad) > usual:
        return f"where {name} >= {min(bad)}"
    return f"where {name} <= {max(bad)}" if max(bad) < usual else ""


def _subset(phrase: str, bad: list[Any], every: list[Any]) -> str:
    failing = list(dict.fromkeys(map(str, bad)))
    is_telling = None not in bad and len(failing) <= min(3, len({str(v) for v in every if v is not None}) / 2)
    return f"{phrase} {' or '.join(failing)}" if is_telling else ""
