"""Speculative decoding: the proposers (n-gram, Medusa, draft model and MTP), and the choice of draft length.

Drafts are verified, and accepted or rejected, by `Scheduler._accept_drafts` in `scheduler/scheduler.py`.
"""
