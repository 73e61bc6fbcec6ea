"""Runs Triton kernels on CPU tensors as a GPU would, with Triton's own interpreter and mends for what it gets wrong.

`session` is the way in, and does not import Triton. The modules that do are loaded at the first launch.
"""
