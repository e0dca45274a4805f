"""The CUDA back end: the same kernels and the same table walk, in Triton."""
