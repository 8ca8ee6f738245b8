"""The user's files: reading them as they are saved, replacing none by accident, and the engine's cache."""
