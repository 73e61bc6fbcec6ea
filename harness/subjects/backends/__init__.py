"""The backends: each is one way to call a subject."""

import importlib

from ...spec import vocabulary
from .base import Backend, Plugin


def load_backend(name: str, dtype: str, device: str) -> Backend:
    """Raises ImportError if what the backend needs is not installed."""
    if name not in vocabulary.BACKENDS:
        return Plugin(name, dtype, device)
    module, _, attribute = vocabulary.BACKENDS[name].code.partition(":")
    backend: Backend = getattr(importlib.import_module(f".{module}", __name__), attribute)(name, dtype, device)
    return backend
