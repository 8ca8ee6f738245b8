"""The supported model families, and how a config.json becomes an Architecture."""

from tp_engine.models.config import read_architecture
from tp_engine.models.registry import FAMILIES

__all__ = ["FAMILIES", "read_architecture"]
