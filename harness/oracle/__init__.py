"""Runs a reference in float64, and derives how far from it a correct kernel may be."""
