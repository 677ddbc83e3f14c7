"""Stored results: readers, the results table, statistics, figures and the report."""
