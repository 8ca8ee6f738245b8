"""The frontend: the user's own process, which holds every request and its tokens and supervises the ranks.

The code calls it "the front". It calls one set of ranks, started and replaced together, a "world", and rank 0
of a world its "leader". A world holds nothing that the front cannot rebuild.
"""
