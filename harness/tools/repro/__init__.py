"""Saves the inputs of a failure with a script that shows it, and runs them again."""
