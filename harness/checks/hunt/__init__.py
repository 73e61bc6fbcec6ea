"""Searches for inputs on which an op fails, and shrinks them."""
