"""Reads GGUF models as llama.cpp writes them. Of these modules, only `files` is quick to import."""
