"""The lightning indexer of DeepSeek Sparse Attention (DSA), which is a part of an attention block."""
