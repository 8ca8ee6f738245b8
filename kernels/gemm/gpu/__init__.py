"""The Triton kernels of dense GEMMs and embeddings, in every weight format."""
