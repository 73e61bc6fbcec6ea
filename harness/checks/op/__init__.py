"""The check of an op or a module."""
