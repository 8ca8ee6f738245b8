"""Starts the ranks, notices when they die or hang, and replaces them."""
