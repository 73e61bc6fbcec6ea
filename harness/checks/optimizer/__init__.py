"""The check of an optimizer."""
