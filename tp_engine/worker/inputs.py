"""Input preparation: lay a step's tokens, positions, slot mappings and sampling parameters out in one buffer.

The buffer is int32, and an *address* is an index into it. It has four parts:

    results | the head's inputs | the forward's inputs | whatever else the step needs

The results are written on the device, and the rest reaches it in one upload. The inputs of the head and the
forward are padded to a shape, and their addresses depend only on that shape, so a CUDA graph can read them. A
padding token has slot -1, so it writes no KV.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tp_engine.declarations.buffers import (
    ALIGNED_WORDS,
    TABLE_PIECE,
    Limits,
    head_sections,
    input_sections,
    result_sections,
    section_words,
)
from tp_engine.declarations.shapes import Shape
from tp_engine.declarations.sharding import round_up
from tp_engine.kernels.ops import Batch, Sampling, StateBatch
from tp_engine.messages import ROW_SETTINGS, StepPlan
from tp_engine.model_executor.context import EncoderInputs, StepInputs
from tp_engine.worker.block_tables import NO_INDICES, RankTables
from tp_engine.worker.transfer import upload_into

Indices = NDArray[Any]


def words(packed: bytes) -> NDArray[np.int32]:
    """View packed bytes as an int32 array."""
    return np.frombuffer(packed, np.int32)


class Tokens(NamedTuple):
    """The tokens of one forward, sequence after sequence."""

    ids: Indices  # [tokens]
    query_lens: Indices  # [sequences]
    context_lens: Indices  # [sequences]
    sequences: Indices  # [sequences]: each one's index in the step's plan

    @classmethod
    def of(cls, plan: StepPlan) -> "Tokens":
        lens = words(plan.query_lens)
        return cls(words(plan.token_ids), lens, words(plan.context_lens), np.arange(len(lens)))


class HeadInputs(NamedTuple):
    """What a head reads, apart from the hidden states."""

    rows: Tensor  # [rows] int32: the logits indices, into the forward's tokens
    sampling: Sampling


class Inputs:
    """Owns the device buffer of a step's inputs, and the host's staging copy of it."""

    def __init__(self, buffer: Tensor, tables: Tensor, limits: Limits) -> None:
        self.buffer = buffer.zero_()
        self.tables = RankTables(tables, limits)
        self.limits = limits
        self.results = _lay_out(result_sections(limits), start=0)
        # The head's inputs end where the forward's begin, so that the two are uploaded together.
        largest_head = section_words(head_sections(limits.max_num_tokens))
        self._forward_start = section_words(result_sections(limits)) + largest_head
        self.staged = np.zeros(len(buffer), np.int32)  # An upload copies it, so it can be reused at once.
        self._end = 0  # Of what has been staged.
        # Views are cached, because on a CPU making one costs as much as a small kernel.
        self.forward_sections = lru_cache(1024)(self._lay_out_forward)
        self.head_sections = lru_cache(1024)(self._lay_out_head)
        self.span = lru_cache(1024)(self._span)
        self.step = lru_cache(1024)(self._view_forward)
        self.head = lru_cache(1024)(self._view_head)
        self._staged_forward = lru_cache(1024)(self._view_staged)

    def result(self, name: str) -> Tensor:
        """Return one of the arrays that `result_sections` lists."""
        return self.buffer[self.results[name]]

    # Staging, on the host

    def begin(self, end_of_inputs: int) -> None:
        """Start staging a step, whose largest forward's inputs end at this address."""
        self._end = end_of_inputs

    def append(self, values: Indices) -> slice:
        """Stage an array of int32 or int64 after the inputs, and return its addresses."""
        flat = values.reshape(-1).view(np.int32)
        place = slice(self._end, self._end + len(flat))
        self.staged[place] = flat
        self._end += round_up(len(flat), ALIGNED_WORDS)
        return place

    def stage_forward(self, plan: StepPlan, tokens: Tokens, shape: Shape) -> Indices:
        """Stage a forward's inputs, padded to `shape`, and return each token's position.

        `tables.apply` must have had the plan's block tables.
        """
        arrays = self._stage_padding(shape)
        count = len(tokens.ids)
        sequences = len(tokens.query_lens)
        query_ends = tokens.query_lens.cumsum()
        sequence_of = np.arange(sequences)
        positions: Indices
        if count == sequences:
            positions = tokens.context_lens - 1
        else:
            sequence_of = sequence_of.repeat(tokens.query_lens)
            positions = np.arange(count) + (tokens.context_lens - query_ends)[sequence_of]
        arrays["token_ids"][:count] = tokens.ids
        arrays["sequence_of"][:count] = sequence_of
        arrays["query_starts"][1:] = count
        arrays["query_starts"][1 : sequences + 1] = query_ends
        arrays["context_lens"][:sequences] = tokens.context_lens
        table_rows = words(plan.tables.rows)[tokens.sequences]
        for table in range(len(self.limits.cache_groups)):
            arrays[f"page_starts.{table}"][:sequences] = self.tables.starts(table, table_rows)
        for name, values in self.at_positions(plan, tokens.sequences[sequence_of], positions).items():
            arrays[name][:count] = values
        return positions

    def at_positions(self, plan: StepPlan, sequences: Indices, positions: Indices) -> dict[str, Indices]:
        """Return each per-token input that depends on the position, for tokens of the plan's `sequences`."""
        values = {"positions": positions}
        if self.limits.has_rope_positions:
            values["rope_rows"] = positions
        if plan.rope_positions:  # They go on counting from that of each sequence's last token in the step.
            last = words(plan.rope_positions)[words(plan.query_lens).cumsum() - 1]
            values["rope_rows"] = positions + (last + 1 - words(plan.context_lens))[sequences]
        table_rows = words(plan.tables.rows)[sequences]
        for table in range(len(self.limits.cache_groups)):
            starts = self.tables.starts(table, table_rows)
            values[f"slots.{table}"] = self.tables.slots(table, starts, positions)
        return values

    def stage_model(self, plan: StepPlan, shape: Shape) -> Indices:
        """Stage the inputs of the model's own forward, and return each token's position."""
        positions = self.stage_forward(plan, Tokens.of(plan), shape)
        arrays = self._staged_forward(shape)
        if plan.rope_positions:
            arrays["rope_rows"][: plan.num_tokens] = words(plan.rope_positions)
        if self.limits.is_encoder:
            lens = words(plan.query_lens)
            ends = lens.cumsum()
            arrays["bounds"][0 : 2 * plan.num_tokens : 2] = (ends - lens).repeat(lens)
            arrays["bounds"][1 : 2 * plan.num_tokens : 2] = ends.repeat(lens)
            if self.limits.padding_id is not None:  # A pad token takes row 0, and no place in the count.
                is_counted = words(plan.token_ids) != self.limits.padding_id
                counts = is_counted.cumsum()
                before = (counts - is_counted)[ends - lens].repeat(lens)
                arrays["rope_rows"][: plan.num_tokens] = (counts - before) * is_counted
        if plan.second_segments:
            firsts = words(plan.second_segments).repeat(words(plan.query_lens))
            arrays["token_types"][: plan.num_tokens] = (firsts > 0) & (positions >= firsts)
        if plan.state_sources:
            arrays["state_sources"][: plan.num_sequences] = words(plan.state_sources)
            indices, slots = words(plan.state_saves).reshape(-1, 2).T
            arrays["state_saves"][indices] = slots
        return positions

    def stage_head(self, padded_rows: int, rows: Indices, settings: Indices | None) -> None:
        """Stage a head's logits indices and its `ROW_SETTINGS`. A padding row greedily reads token 0."""
        sections = self.head_sections(padded_rows)
        self.staged[self.span(padded_rows, None)] = 0
        self.staged[sections["rows"]][: len(rows)] = rows
        if settings is not None:
            columns = self.staged[sections["settings"]].reshape(4, -1)
            columns[:, : len(rows)] = settings.view(np.int32).reshape(-1, ROW_SETTINGS.itemsize // 4).T[:4]

    def stage_noise(self, padded_rows: int, noise: NDArray[np.uint64]) -> None:
        self.staged[self.head_sections(padded_rows)["noise"]].view(np.uint64)[: len(noise)] = noise

    def upload(self, head_rows: int) -> None:
        """Upload what has been staged, and with it the block table entries that have changed.

        Only a step that changes more than `TABLE_PIECE` entries takes more than one copy.
        """
        start = self.span(head_rows, None).start
        stale = self.tables.stale
        if not len(stale):
            upload_into(self.staged[start : self._end], self.buffer, start)
        for first in range(0, len(stale), TABLE_PIECE):
            indices = stale[first : first + TABLE_PIECE]
            middle = self._end + len(indices)
            end = middle + len(indices)
            self.staged[self._end : middle] = indices
            self.staged[middle:end] = self.tables.host[indices]
            upload_into(self.staged[start:end], self.buffer, start)
            self.tables.device[self.buffer[self._end : middle]] = self.buffer[middle:end]
            start = self._end
        self.tables.stale = NO_INDICES

    def clear(self, shape: Shape) -> None:
        """Fill the inputs of a forward of this shape, and of a head with as many rows, with padding alone."""
        self._stage_padding(shape)
        self.staged[self.span(shape.tokens, None)] = 0
        span = self.span(shape.tokens, shape)
        upload_into(self.staged[span], self.buffer, span.start)

    def _stage_padding(self, shape: Shape) -> dict[str, Indices]:
        """Reset the staged forward to padding, and return a view of each array in it."""
        self.staged[self.span(0, shape)] = 0
        arrays = self._staged_forward(shape)
        arrays["sequence_of"].fill(-1)
        for table in range(len(self.limits.cache_groups)):
            arrays[f"slots.{table}"].fill(-1)
        if self.limits.state_slots:
            arrays["state_sources"].fill(-1)
            arrays["state_saves"].fill(-1)
        return arrays

    # Addresses and views

    def _span(self, head_rows: int, shape: Shape | None) -> slice:
        """The addresses of a head's inputs, and of any forward's that follow them."""
        sections = input_sections(self.limits, shape.tokens, shape.sequences) if shape else {}
        start = self._forward_start - section_words(head_sections(head_rows))
        return slice(start, self._forward_start + section_words(sections))

    def _lay_out_forward(self, shape: Shape) -> dict[str, slice]:
        return _lay_out(input_sections(self.limits, shape.tokens, shape.sequences), self._forward_start)

    def _lay_out_head(self, rows: int) -> dict[str, slice]:
        return _lay_out(head_sections(rows), self.span(rows, None).start)

    def _view_staged(self, shape: Shape) -> dict[str, Indices]:
        return {name: self.staged[section] for name, section in self.forward_sections(shape).items()}

    def _view_head(self, padded_rows: int, rows: range) -> HeadInputs:
        """Views of some of the rows of a head that has `padded_rows` in all."""
        arrays = {name: self.buffer[section] for name, section in self.head_sections(padded_rows).items()}
        part = slice(rows.start, rows.stop)
        columns = arrays["settings"].view(4, -1)[:, part]
        temperature, top_p, min_p = (column.view(torch.float32) for column in columns[:3])
        noise = arrays["noise"].view(torch.int64)[part]
        return HeadInputs(arrays["rows"][part], Sampling(temperature, top_p, min_p, columns[3], noise))

    def _view_forward(self, shape: Shape) -> StepInputs:
        """The attention and recurrent state metadata for this shape, as views of the buffer."""
        arrays = {name: self.buffer[section] for name, section in self.forward_sections(shape).items()}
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
        encoder = None
        if self.limits.is_encoder:
            encoder = EncoderInputs(arrays["bounds"].view(-1, 2), arrays["token_types"])
        rope_rows = arrays.get("rope_rows", arrays["positions"])
        return StepInputs(arrays["token_ids"], arrays["sequence_of"], batches, rope_rows, states, encoder)


def _lay_out(sizes: dict[str, int], start: int) -> dict[str, slice]:
    """Place arrays of these sizes one after another from `start`, each on an aligned address."""
    sections = {}
    for name, size in sizes.items():
        sections[name] = slice(start, start + size)
        start += round_up(size, ALIGNED_WORDS)
    return sections
