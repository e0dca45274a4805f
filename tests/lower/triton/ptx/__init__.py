"""Runs the PTX that Triton really compiles, on host memory, through Triton's own launch path.

`translate.py` turns a kernel into a C function that runs one thread up to its next barrier or
shuffle. `block.c` calls it for one thread after another, forward or in reverse, so a missing
barrier gives a wrong result in one of the orders. `driver.py` puts this in the place of the GPU.
"""
