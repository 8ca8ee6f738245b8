"""The stages of pipeline parallelism, and the ranks and layers that each one has."""

from typing import NamedTuple, Self

from tp_engine.errors import InputError


class WorldShape(NamedTuple):
    """A world's tensor- and pipeline-parallel sizes. Ranks are numbered stage by stage."""

    tp_size: int
    pp_size: int

    @classmethod
    def of(cls, ranks: int, wanted_stages: int | None) -> Self:
        """Fit a shape to `ranks`, which may be fewer than were asked for after a loss.

        It takes the smallest stage count that divides `ranks`, starting from `wanted_stages`, or from `ranks`
        if that is less.
        """
        least = min(wanted_stages or 1, ranks)
        stages = next(count for count in range(least, ranks + 1) if ranks % count == 0)
        return cls(ranks // stages, stages)

    def __str__(self) -> str:
        if self.pp_size == 1:
            return f"tp_size {self.tp_size}"
        return f"tp_size {self.tp_size} and pp_size {self.pp_size}"


class Stage(NamedTuple):
    """One pipeline stage's range of layers. The first also has the embedding, and the last the LM head."""

    depths: tuple[int, ...]  # The number of layers in each of the pipeline's stages.
    number: int = 0

    @property
    def layers(self) -> range:
        first = sum(self.depths[: self.number])
        return range(first, first + self.depths[self.number])

    @property
    def is_first(self) -> bool:
        return self.number == 0

    @property
    def is_last(self) -> bool:
        return self.number == len(self.depths) - 1


def check_pp_size(layers: int, pp_size: int) -> None:
    if pp_size > layers:
        raise InputError(
            f"pp_size {pp_size} is impossible: this model has {layers} layers and each stage needs one. "
            f"Choose a pp_size from 1 to {layers}."
        )
