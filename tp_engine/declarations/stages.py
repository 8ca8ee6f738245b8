"""A pipeline's stages: which ranks and which layers each has."""

from typing import NamedTuple, Self

from tp_engine.errors import InputError


class WorldShape(NamedTuple):
    """A world's ranks count stage by stage, with `tp_size` in each of `pp_size` stages."""

    tp_size: int
    pp_size: int

    @classmethod
    def of(cls, ranks: int, wanted_stages: int | None) -> Self:
        """A world that has shrunk takes the fewest stages, from those wanted on, that divide its ranks."""
        least = min(wanted_stages or 1, ranks)
        stages = next(count for count in range(least, ranks + 1) if ranks % count == 0)
        return cls(ranks // stages, stages)

    def __str__(self) -> str:
        if self.pp_size == 1:
            return f"tp_size {self.tp_size}"
        return f"tp_size {self.tp_size} and pp_size {self.pp_size}"


class Stage(NamedTuple):
    """A range of the layers. The first stage also has the embedding, and the last has the head."""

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
