"""The kernels of sampling and logit processing, and the cases that check them."""
