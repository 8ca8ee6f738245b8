"""Mamba-2, the state space layer of Nemotron and Granite 4."""
