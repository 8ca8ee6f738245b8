"""The Numba kernels of mixtures of experts (MoE)."""
