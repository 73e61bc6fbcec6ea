"""Checks of torch's own ops, on the samples of its OpInfo database."""
