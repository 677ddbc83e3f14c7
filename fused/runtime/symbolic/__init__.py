"""Sizes as symbols, so that one recording of a call serves its other shapes too."""
