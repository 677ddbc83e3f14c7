"""What `explain` returns, and its pictures."""
