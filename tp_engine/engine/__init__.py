"""The engine core: start-up, the step loop, and recovery from failed steps.

Rank 0 is the leader, which schedules, and the other ranks are its followers. The front is the process that
takes users' requests. A world is one set of rank processes. Start with `leader.py`.
"""
