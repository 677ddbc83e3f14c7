"""Plain text for people: escaping, units, name filters and tables."""
