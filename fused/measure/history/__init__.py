"""Measuring many commits into an asv results folder, here or on a cluster."""
