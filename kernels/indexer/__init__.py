"""The lightning indexer of DeepSeek Sparse Attention (DSA), which picks the keys that a token reads."""
