"""Number formats, ulps and rounding, and plain tools for tensors."""
