"""Runs a `Check` in a child process and brings back its `Result`. Only the child imports torch."""

from .runner import Runner

__all__ = ["Runner"]
