"""Rotary position embeddings (RoPE) as plain data."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Rope:
    """Rotary frequencies, with any scaling already applied."""

    frequencies: tuple[float, ...]  # inv_freq: radians per position, for each rotated pair.
    scale: float = 1.0  # Multiplies the cosines and sines.
    long_frequencies: tuple[float, ...] = ()  # LongRoPE's, for sequences of more than `long_after` tokens.
    long_after: int = 0

    def table_shape(self, max_seq_len: int) -> tuple[int, int]:
        """Return the shape of the cos/sin table.

        With LongRoPE, the rows for long sequences follow the `long_after` rows for short ones.
        """
        has_long = 0 < self.long_after < max_seq_len
        rows = self.long_after + max_seq_len if has_long else max_seq_len
        return rows, 2 * len(self.frequencies)

    def switching_after(self, long_after: int) -> "Rope":
        """Return this RoPE with a table that is laid out as that of a model whose threshold is `long_after`.

        All layers index their tables with the same RoPE positions, a drafter's included.
        """
        long_frequencies = (self.long_frequencies or self.frequencies) if long_after else ()
        return replace(self, long_frequencies=long_frequencies, long_after=long_after)


NO_ROPE = Rope(frequencies=(0.0,))  # NoPE, expressed as a rotation by zero.


@dataclass(frozen=True)
class QueryScale:
    """Llama 4's attention temperature: a query is multiplied by 1 + beta * ln(1 + position // interval)."""

    beta: float
    interval: int
