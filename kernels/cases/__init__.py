"""Run a back end's operations on seeded inputs and measure them against the reference.

`tp-engine doctor`, the tests and the kernel benchmark all build their cases with `standard.Cases`. This file
imports nothing, because each subject's cases.py imports `case` from this package.
"""
