"""Measuring one revision, or two in turns."""
