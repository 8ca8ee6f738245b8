"""The user's process: it holds the requests and every token so far, and supervises the ranks."""
