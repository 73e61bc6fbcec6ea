"""Judges dropout: finds the masks that the subject drew, gives them to the reference, and tests them."""
