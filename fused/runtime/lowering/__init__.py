"""From a captured graph to the one that the runtime plans."""
