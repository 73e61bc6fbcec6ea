"""Judges one output of one sample against its reference and its bound."""
