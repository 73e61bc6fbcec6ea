"""How each op turns its operands' errors into its outputs' errors. Adding a rule is one `@rule` entry."""

from . import ctc, decisions, linear, movement, ordering, pointwise, resampling, scattering
from .registry import EXACT, RULES, Rule

__all__ = [
    "EXACT",
    "RULES",
    "Rule",
    "ctc",
    "decisions",
    "linear",
    "movement",
    "ordering",
    "pointwise",
    "resampling",
    "scattering",
]
