"""The CPU back end: Numba kernels in float32, whose sums run in an order that no batch changes."""
