"""The Triton kernels of mixtures of experts (MoE)."""
