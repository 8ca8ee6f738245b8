"""The Numba kernels of Gated DeltaNet."""
