"""Structured output: from a JSON schema to a grammar, and from a grammar to each step's token masks."""
