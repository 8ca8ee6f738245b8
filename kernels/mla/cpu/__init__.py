"""The Numba kernels of multi-head latent attention (MLA)."""
