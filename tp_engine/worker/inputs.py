"""Input preparation: turn a `StepPlan` into positions and slot mappings in one device buffer.

The inputs are padded to a shape that a CUDA graph can replay. A padding token has slot -1, so it writes no
KV.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tp_engine.declarations.buffers import ALIGNED_WORDS, TABLE_PIECE, Limits, input_sections
from tp_engine.declarations.shapes import Shape
from tp_engine.declarations.sharding import round_up
from tp_engine.kernels.ops import Batch, StateBatch
from tp_engine.messages import StepPlan
from tp_engine.model_executor.context import StepInputs
from tp_engine.worker.block_tables import NO_INDICES, RankTables
from tp_engine.worker.transfer import upload_into


def words(packed: bytes) -> NDArray[np.int32]:
    """View packed bytes as an int32 array."""
    return np.frombuffer(packed, np.int32)


class Inputs:
    """Owns the device buffer of a step's inputs.

    It is persistent, because a CUDA graph reads them from fixed addresses.
    """

    def __init__(self, buffer: Tensor, tables: Tensor, limits: Limits) -> None:
        self.buffer = buffer
        self.tables = RankTables(tables, limits)
        self.limits = limits
        # The host's staging copy. An upload copies it, so it can be reused at once.
        self._staged = np.zeros(len(buffer), np.int32)
        self._staged_arrays = lru_cache(1024)(self._view_staged)
        self._sections = lru_cache(1024)(self._lay_out)
        self.step = lru_cache(1024)(self._views)

    def clear(self, shape: Shape) -> None:
        """Fill the buffer with padding alone."""
        staged, _ = self._padding_only(shape)
        upload_into(staged, self.buffer)

    def load(self, plan: StepPlan, shape: Shape) -> NDArray[Any]:
        """Upload a step's inputs, padded to `shape`, and return each token's position.

        `tables.apply` must have had the plan's block tables.
        """
        query_lens = words(plan.query_lens)
        context_lens = words(plan.context_lens)
        tokens = plan.num_tokens
        sequences = plan.num_sequences
        staged, arrays = self._padding_only(shape)

        query_ends = query_lens.cumsum()
        sequence_of = np.arange(sequences)
        positions: NDArray[Any]
        if tokens == sequences:
            positions = context_lens - 1
        else:
            sequence_of = sequence_of.repeat(query_lens)
            positions = np.arange(tokens) + (context_lens - query_ends)[sequence_of]
        arrays["token_ids"][:tokens] = words(plan.token_ids)
        arrays["positions"][:tokens] = positions
        arrays["sequence_of"][:tokens] = sequence_of
        arrays["query_starts"][1:] = tokens
        arrays["query_starts"][1 : sequences + 1] = query_ends
        arrays["context_lens"][:sequences] = context_lens
        if self.limits.has_rope_positions:
            arrays["rope_rows"][:tokens] = words(plan.rope_positions) if plan.rope_positions else positions

        if plan.state_sources:
            arrays["state_sources"][:sequences] = words(plan.state_sources)
            indices, slots = words(plan.state_saves).reshape(-1, 2).T
            arrays["state_saves"][indices] = slots

        rows = words(plan.tables.rows)
        for table in range(len(self.limits.cache_groups)):
            starts = self.tables.starts(table, rows)
            arrays[f"page_starts.{table}"][:sequences] = starts
            arrays[f"slots.{table}"][:tokens] = self.tables.slots(table, starts[sequence_of], positions)
        self._upload(len(staged))
        return positions

    def _upload(self, length: int) -> None:
        """Upload the first `length` staged words, and with them the block table entries that have changed.

        Only a step that changes more than `TABLE_PIECE` entries takes more than one copy.
        """
        stale = self.tables.stale
        if not len(stale):
            upload_into(self._staged[:length], self.buffer)
        for start in range(0, len(stale), TABLE_PIECE):
            indices = stale[start : start + TABLE_PIECE]
            middle = length + len(indices)
            end = middle + len(indices)
            self._staged[length:middle] = indices
            self._staged[middle:end] = self.tables.host[indices]
            upload_into(self._staged[:end], self.buffer)
            self.tables.device[self.buffer[length:middle]] = self.buffer[middle:end]
        self.tables.stale = NO_INDICES

    def _lay_out(self, shape: Shape) -> dict[str, slice]:
        """Where each array lies in the buffer. The changes to the block tables take the rest."""
        sections = {}
        start = 0
        for name, size in input_sections(self.limits, shape.tokens, shape.sequences).items():
            sections[name] = slice(start, start + size)
            start += round_up(size, ALIGNED_WORDS)
        return sections | {"table_changes": slice(start, None)}

    def _view_staged(self, shape: Shape) -> dict[str, NDArray[Any]]:
        return {name: self._staged[section] for name, section in self._sections(shape).items()}

    def _views(self, shape: Shape) -> StepInputs:
        """The attention and recurrent state metadata for this shape, as views of the buffer."""
        arrays = {name: self.buffer[section] for name, section in self._sections(shape).items()}
        batches = tuple(
            Batch(
                token_ids=arrays["token_ids"],
                positions=arrays["positions"],
                slots=arrays[f"slots.{table}"],
                sequence_of=arrays["sequence_of"],
                query_starts=arrays["query_starts"],
                context_lens=arrays["context_lens"],
                page_starts=arrays[f"page_starts.{table}"],
                pages=self.tables.device,
                max_query=shape.max_query,
            )
            for table in range(len(self.limits.cache_groups))
        )
        states = None
        if self.limits.state_slots:
            states = StateBatch(
                sequence_of=arrays["sequence_of"],
                query_starts=arrays["query_starts"],
                sources=arrays["state_sources"],
                saves=arrays["state_saves"],
                max_query=shape.max_query,
            )
        return StepInputs(arrays["token_ids"], batches, arrays.get("rope_rows", arrays["positions"]), states)

    def _padding_only(self, shape: Shape) -> tuple[NDArray[np.int32], dict[str, NDArray[Any]]]:
        """Reset the host's staging copy to padding, and return it with a view of each array in it."""
        staged = self._staged[: self._sections(shape)["table_changes"].start]
        staged.fill(0)
        arrays = self._staged_arrays(shape)
        arrays["sequence_of"].fill(-1)
        for table in range(len(self.limits.cache_groups)):
            arrays[f"slots.{table}"].fill(-1)
        if self.limits.state_slots:
            arrays["state_sources"].fill(-1)
            arrays["state_saves"].fill(-1)
        return staged, arrays
