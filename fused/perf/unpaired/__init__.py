"""Comparisons of stored results, which were not timed in turns."""
