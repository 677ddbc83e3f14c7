"""Calls that carry a key-value cache of transformers, which grows in place."""
