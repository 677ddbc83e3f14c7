"""Takes out ops that only rearrange values. Each costs a call, and another in the backward pass."""
