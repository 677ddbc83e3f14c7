"""One module for each op or family. Each has a list named CASES, which the catalogue finds."""
