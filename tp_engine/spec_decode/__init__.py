"""Speculative decoding: the drafters, and the policy that chooses how many tokens they draft."""
