"""Conversations with tools and reasoning: the prompt, the grammar of the reply, and the reply's parser."""
