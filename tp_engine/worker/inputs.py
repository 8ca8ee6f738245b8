"""Input preparation: turn a `StepPlan` into positions, slot mappings and block tables in one device buffer.

The inputs are padded to a shape that a CUDA graph can replay. A padding token has slot -1, so it writes no
KV.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tp_engine.declarations.buffers import ALIGNED_WORDS, Limits, input_sections
from tp_engine.declarations.shapes import Shape
from tp_engine.declarations.sharding import round_up
from tp_engine.kernels.ops import Batch, StateBatch
from tp_engine.messages import StepPlan
from tp_engine.model_executor.context import StepInputs
from tp_engine.worker.transfer import upload_into


def words(packed: bytes) -> NDArray[np.int32]:
    """View packed bytes as an int32 array."""
    return np.frombuffer(packed, np.int32)


class Inputs:
    """Owns the device buffer of a step's inputs.

    It is persistent, because a CUDA graph reads them from fixed addresses.
    """

    def __init__(self, buffer: Tensor, limits: Limits) -> None:
        self.buffer = buffer
        self.limits = limits
        # The host's staging copy. An upload copies it, so it can be reused at once.
        self._staged = np.zeros(len(buffer), np.int32)
        self._staged_arrays = lru_cache(1024)(self._view_staged)
        self._sections = lru_cache(1024)(self._lay_out)
        self.step = lru_cache(1024)(self._views)

    def clear(self, shape: Shape) -> None:
        """Fill the buffer with padding alone."""
        staged, _ = self._padding_only(shape, page_count=0)
        upload_into(staged, self.buffer)

    def load(self, plan: StepPlan, shape: Shape) -> NDArray[Any]:
        """Upload a step's inputs, padded to `shape`, and return each token's position."""
        query_lens = words(plan.query_lens)
        context_lens = words(plan.context_lens)
        page_counts = words(plan.page_counts)
        pages = words(plan.pages)
        tokens = plan.num_tokens
        sequences = plan.num_sequences
        staged, arrays = self._padding_only(shape, len(pages))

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
        arrays["pages"][: len(pages)] = pages
        if self.limits.long_rope_after:
            is_long = np.isin(sequence_of, plan.long_rope)
            arrays["rope_rows"][:tokens] = np.where(is_long, self.limits.long_rope_after, 0) + positions

        if plan.state_sources:
            arrays["state_sources"][:sequences] = words(plan.state_sources)
            indices, slots = words(plan.state_saves).reshape(-1, 2).T
            arrays["state_saves"][indices] = slots

        page_size = self.limits.page_size
        page_index, offset = np.divmod(positions, page_size)
        page_starts = page_counts.cumsum() - page_counts
        tables = len(self.limits.windows)
        for table in range(tables):
            arrays[f"page_starts.{table}"][:sequences] = page_starts
            arrays[f"slots.{table}"][:tokens] = (
                pages[page_starts[sequence_of] + page_index] * page_size + offset
            )
            page_starts += len(pages) // tables
        upload_into(staged, self.buffer)
        return positions

    def _lay_out(self, shape: Shape) -> dict[str, slice]:
        """Where each array lies in the buffer. The block tables take the rest."""
        sections = {}
        start = 0
        for name, size in input_sections(self.limits, shape.tokens, shape.sequences).items():
            sections[name] = slice(start, start + size)
            start += round_up(size, ALIGNED_WORDS)
        return sections | {"pages": slice(start, None)}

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
                pages=arrays["pages"],
                max_query=shape.max_query,
            )
            for table in range(len(self.limits.windows))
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
        return StepInputs(batches, rope_rows=arrays.get("rope_rows", arrays["positions"]), states=states)

    def _padding_only(
        self, shape: Shape, page_count: int
    ) -> tuple[NDArray[np.int32], dict[str, NDArray[Any]]]:
        """Reset the host's staging copy to padding, and return it with a view of each array in it."""
        staged = self._staged[: self._sections(shape)["pages"].start + page_count]
        staged.fill(0)
        arrays = self._staged_arrays(shape)
        arrays["sequence_of"].fill(-1)
        for table in range(len(self.limits.windows)):
            arrays[f"slots.{table}"].fill(-1)
        if self.limits.state_slots:
            arrays["state_sources"].fill(-1)
            arrays["state_saves"].fill(-1)
        return staged, arrays
