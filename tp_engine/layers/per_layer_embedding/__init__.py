"""Gemma 4's per-layer embeddings."""
