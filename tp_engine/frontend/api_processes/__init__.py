"""The two ends of the link between a server's API processes and its one supervisor.

An API process tokenizes, detokenizes and streams. The supervisor keeps only the tokens, and the worlds.
"""
