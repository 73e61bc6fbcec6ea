"""The Python door: `harness.run`, `harness.check` and their kin."""
