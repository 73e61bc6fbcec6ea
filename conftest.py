"""This repository's pytest settings."""

import os

import pytest
from hypothesis import HealthCheck, settings

# xdist does not limit torch's threads, and each worker has one core.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def two_calls_a_sample(monkeypatch):
    """For tests that count calls: the only probe is the one that repeats a sample."""
    from harness.checks.op.probes import PROBES

    for name in set(PROBES) - {"repeat"}:
        monkeypatch.delitem(PROBES, name)
