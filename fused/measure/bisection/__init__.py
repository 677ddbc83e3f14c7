"""Finding the commits behind a change, by paired comparisons."""
