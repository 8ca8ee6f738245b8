"""One file for each API: it turns a body into a `Generation`, and writes the `Reply` in its own shape."""
