"""`harness compare`: one verdict on a generated kernel.

The candidate runs in a process of its own, which records its outputs. This process never loads it: it runs the
reference, and judges the recording as `harness verify` does.
"""
