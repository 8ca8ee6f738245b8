"""Image input: from the parts of a message to the pixels and placeholder tokens that a request carries."""
