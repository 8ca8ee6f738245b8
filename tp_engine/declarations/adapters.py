"""LoRA adapters as plain data. An adapted matrix W computes W x + scale * B A x."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

BASE_MODEL = 0  # The adapter id that means no adapter. Adapters count from 1, in the order given.


class LowRank(NamedTuple):
    """The LoRA rank and scale of one adapter for one matrix."""

    rank: int
    scale: float


@dataclass(frozen=True)
class Adapter:
    """A PEFT folder that has been checked against the model."""

    name: str
    path: Path
    matrices: dict[str, LowRank]  # By the declared name of the model's matrix.


def factor_source(adapter: int | str, factor: str, matrix: str) -> str:
    """Return the source name under which an adapter's A or B for a matrix is read."""
    return f"adapter.{adapter}.{factor}.{matrix}"


def update_name(matrix: str, part: int) -> str:
    """Return the name of the LoRA weights for one part of a matrix, to which `.a` or `.b` is added."""
    return f"{matrix}.lora{part}"
