"""A folder for `PYTHONPATH`, which is never imported as a package."""
