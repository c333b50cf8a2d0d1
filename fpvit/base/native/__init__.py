"""Holds the C kernels for CPUs, which setup.py compiles, and the code that loads them.

Each kernel repeats a function that is written for NumPy or JAX. That function defines the result,
the tests hold the kernel to it, and an install without a compiler runs it.
"""
