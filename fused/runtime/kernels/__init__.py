"""CPU kernels that only the runtime launches."""
