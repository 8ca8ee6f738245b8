"""The blocks of an encoder such as BERT."""
