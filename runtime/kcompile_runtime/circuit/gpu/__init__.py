"""The CUDA kernel: a whole task in one Triton launch."""
