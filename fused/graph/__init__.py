"""Graph passes that put the fused ops into an unmodified model."""
