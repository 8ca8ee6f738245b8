"""The Numba kernels of paged attention."""
