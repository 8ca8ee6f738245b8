"""The kernels of paged attention, and the cases that check them."""
