"""Builds a check's `Result` from the records that its judges return."""
