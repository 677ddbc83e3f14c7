"""Views of a comparison, and the unit formatter and escapers that every view shares."""
