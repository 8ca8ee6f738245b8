"""The kernels of mixtures of experts (MoE), and the cases that check them."""
