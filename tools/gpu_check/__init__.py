"""Tests and benchmarks the CUDA kernels on a GPU host."""
