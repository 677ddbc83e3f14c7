"""Measures how often `fused compare` and `asv continuous` are right on this machine."""
