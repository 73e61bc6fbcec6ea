"""Seeded samples: sizes, value suites and layouts."""
