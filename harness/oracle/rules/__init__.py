"""How each op turns its operands' errors into its outputs' errors. Adding a rule is one `@rule` entry."""

from . import decisions, linear, movement, ordering, pointwise, resampling
from .registry import EXACT, RULES, Rule

__all__ = ["EXACT", "RULES", "Rule", "decisions", "linear", "movement", "ordering", "pointwise", "resampling"]
