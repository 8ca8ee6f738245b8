"""Other engines' names for options and for the Python API, and what becomes of each here."""
