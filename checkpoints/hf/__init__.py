"""Reads Hugging Face folders: their weights, their settings, and PEFT adapters."""
