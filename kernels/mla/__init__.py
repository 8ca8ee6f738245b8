"""The kernels of multi-head latent attention (MLA), and the cases that check them."""
