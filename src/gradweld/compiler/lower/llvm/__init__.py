"""The CPU back end: kernels as vectorised machine code, through llvmlite."""
