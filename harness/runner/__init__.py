"""Runs tasks in child processes, and gathers their results. Only a process that runs a task imports torch."""
