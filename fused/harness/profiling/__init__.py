"""`fused.profile`, and where an optimised model's time goes."""
