"""Keeps a captured graph true to its model: what the model read, what it wrote, and what to do
when the two part.
"""
