"""Chains of ops that no rule took become generated kernels."""
