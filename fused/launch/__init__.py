"""What all ops share: building kernels, planning a launch, and the ties to torch."""
