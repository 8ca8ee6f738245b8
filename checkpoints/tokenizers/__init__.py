"""Turns published tokenizers into files that need only the `tokenizers` library."""
