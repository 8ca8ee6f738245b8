"""Grouped-query attention (GQA)."""
