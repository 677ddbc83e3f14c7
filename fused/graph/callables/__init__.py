"""A user's callable: its parameters, and how it is handed the arguments of another's call."""
