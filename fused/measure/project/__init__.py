"""A user's project: its configuration, its commits and their builds."""
