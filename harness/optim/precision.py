"""Adam's precision modes."""

import enum


class Precision(enum.Enum):
    """What `Adam` keeps in 16 bits. `Precision("mixed")` takes a member's name or its value, in any case."""

    FULL_PRECISION = "full"
    MIXED_PRECISION = "mixed"
    MEMORY_EFFICIENT_MIXED_PRECISION = "memory_efficient"
    PURE_FP16 = "pure_fp16"

    @classmethod
    def _missing_(cls, value: object) -> "Precision":
        for member in cls:
            if isinstance(value, str) and value.lower() in (member.value, member.name.lower()):
                return member
        raise ValueError(f"unknown precision {value!r}; choose from {', '.join(member.value for member in cls)}")


class PrecisionError(ValueError, AssertionError):
    """A parameter's dtype does not suit the mode. Code written for fairscale expects an `AssertionError`."""
