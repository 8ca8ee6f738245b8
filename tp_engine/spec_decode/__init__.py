"""Speculative decoding: the choice of draft length, and one file for each way of drafting.

`declarations/drafters.py` defines what a drafter is. Drafts are accepted on the device by `Stager.accept` in
`worker/staging.py`, and committed by `Scheduler._accept_drafts` in `scheduler/scheduler.py`.

That verify step takes the place of vLLM's rejection sampler: a draft is accepted only if it equals the token
that the target model samples at its position. Two drafters are not in this package: EAGLE-3 is in
`layers/eagle3`, and DFlash is in `layers/dflash`.
"""
