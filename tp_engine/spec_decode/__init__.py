"""Speculative decoding: the choice of draft length, and one file for each way of drafting.

`declarations/drafters.py` defines what a drafter is. Drafts are accepted on the device by `Stager.accept` in
`worker/staging.py`, and committed by `Scheduler._accept_drafts` in `scheduler/scheduler.py`.
"""
