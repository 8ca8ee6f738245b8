"""The kernels of dense GEMMs and embeddings, in every weight format, and the cases that check them."""
