"""Optimizers that torch lacks. They are fit to train with, and the registry checks each."""

from .lars import LARS, compute_adaptive_lr

__all__ = ["LARS", "compute_adaptive_lr"]
