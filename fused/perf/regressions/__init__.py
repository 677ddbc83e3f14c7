"""From the results table to what changed, and at which commit."""
