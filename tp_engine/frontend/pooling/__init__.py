"""The front's part of embedding, reranking and classification."""
