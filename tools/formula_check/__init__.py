"""Generated kernels against eager torch and torch.compile."""
