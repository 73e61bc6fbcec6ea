"""The check of an optimizer."""

from .check import OptimizerCheck

__all__ = ["OptimizerCheck"]
