"""Views of a comparison: its tables, its DataFrame and its chart."""
