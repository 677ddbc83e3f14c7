"""What the sparse and hashed layers share."""
