"""`fused bench --model` for generation, and for narrow weights with what they lose."""
