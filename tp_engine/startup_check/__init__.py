"""The start-up check, which proves the kernels, the graphs and the collectives on the user's own machine.

| File | Job |
| --- | --- |
| `world.py` | The check as a starting world goes through it |
| `probes.py` | Lists the calls to check: each operation of a model, at its real shapes |
| `trial.py` | The child process that runs them against the float64 reference |
| `judge.py` | Watches that child, rejects what fails or hangs, and makes the ranks agree |
| `verdicts.py` | The result, and the key under which it is cached |
| `machine.py` | The facts about a machine that a verdict depends on |
| `graphs.py` | Compares replayed steps with eager ones, on the loaded model |
| `collectives.py` | Compares real sums over the ranks with what they should be |
"""
