"""The Numba kernels of encoders."""
