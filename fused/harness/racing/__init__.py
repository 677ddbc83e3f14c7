"""Races of the user's own callables. Importing this imports no torch."""
