"""Holds `LoRARequest`, under the import path that vLLM's users know.

LoRA itself is declared in `declarations/adapters.py`, and computed in `model_executor/linear.py`.
"""
