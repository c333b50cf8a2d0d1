"""Jitted, sharded score kernels."""
