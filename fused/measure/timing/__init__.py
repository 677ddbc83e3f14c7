"""Timing callables in this process."""
