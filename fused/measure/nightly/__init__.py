"""The nightly run: measure, confirm, bisect, and alert once."""
