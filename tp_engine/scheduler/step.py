"""A scheduled step, and its packing into the flat `StepPlan` that the ranks run."""

from array import array
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tp_engine.messages import ROW_SETTINGS, BlockTables, RowExtras, SamplingBatch, StepPlan
from tp_engine.scheduler.sequence import Sequence

GREEDY = bytes(ROW_SETTINGS.itemsize)


class CannotPlanAhead(Exception):
    """Raised when the next step cannot be planned until the step in flight has ended."""


class Chunk(Struct, gc=False):
    """One sequence's part of a step: the positions from `start` up to `end`, and then any drafts."""

    seq: Sequence
    start: int
    end: int
    drafts: list[int]
    # The sequence's drafts in the step before, which this chunk's positions assume to be accepted.
    unsettled: int = 0
    first_row: int = 0  # Its first logits row. Rows for prompt logprobs come before those that sample.
    row: int = -1  # The logits row that samples the token at `end`, if it has one.
    accepted: int = 0  # How many of its drafts were accepted, once it has committed.
    # If a drafter is to draft after it: the first position that the drafter may not write to, the chunk's
    # index among those that draft, and the positions that the drafter must catch up on.
    drafting_end: int = 0
    draft_index: int = -1
    catch_up: range = range(0)
    # With recurrent states: the slot of its initial state, and (position, slot) for each state that it saves.
    state_source: int = -1
    state_saves: tuple[tuple[int, int], ...] = ()
    is_void: bool = False  # Its grammar mask came too late, so another step computes it again.


@dataclass(slots=True)
class Step:
    """The leader's record of a step, from its planning to its commit."""

    chunks: list[Chunk]
    plan: StepPlan
    sampling: SamplingBatch
    # The chunks whose penalties or masks depend on the token that the previous step samples.
    late_chunks: list[Chunk]
    has_new: bool = False  # Whether a sequence joins the batch.
    launched_at: float = 0.0  # By `time.perf_counter`.
    encoding_ids: Collection[int] = ()  # The requests for which the vision tower runs.

    @property
    def ids(self) -> list[int]:
        ids = [chunk.seq.id for chunk in self.chunks]
        return list(dict.fromkeys([*ids, *self.encoding_ids])) if self.encoding_ids else ids

    def owners(self, indices: tuple[int, ...]) -> list[int]:
        """The ids of the requests that own the tokens at these indices in the step."""
        owner_of = []
        for chunk in self.chunks:
            owner_of += [chunk.seq.id] * (chunk.end - chunk.start + len(chunk.drafts))
        return list(dict.fromkeys(owner_of[index] for index in indices))


def pack(chunks: list[Chunk]) -> Step:
    """Flatten the chunks into a step, and advance each sequence's `planned` and `pending`."""
    if chunks and chunks[0].seq.tables:  # Sequences with a common prefix become neighbours.
        chunks.sort(key=lambda chunk: chunk.seq.tables[0])
    layout = _Layout()
    layout.add(chunks)
    sequences = [chunk.seq for chunk in chunks]
    plan = StepPlan(
        token_ids=as_int32(layout.token_ids),
        query_lens=as_int32([chunk.end - chunk.start + len(chunk.drafts) for chunk in chunks]),
        context_lens=as_int32([chunk.end + len(chunk.drafts) for chunk in chunks]),
        tables=table_changes(sequences),
        rows=as_int32(layout.rows),
        carries_tokens=min(layout.token_ids, default=0) < 0,
        samples_later=bool(layout.late_chunks),
        embeddings=layout.embeddings,
        adapters=[seq.request.adapter for seq in sequences],
    )
    if layout.has_drafts:
        plan.draft_counts = as_int32([len(chunk.drafts) for chunk in chunks])
    plan.rope_positions = rope_positions(plan, sequences)
    if chunks and chunks[0].state_saves:
        plan.state_sources = as_int32([chunk.state_source for chunk in chunks])
        plan.state_saves = _state_saves(chunks)
    return Step(chunks, plan, SamplingBatch(b"".join(layout.settings), layout.extras), layout.late_chunks)


def pack_pooling(step: Step) -> None:
    """Tell the ranks where each sequence's pooled tokens begin, and where its second text does."""
    plan = step.plan
    requests = [chunk.seq.request for chunk in step.chunks]
    pooled = [chunk for chunk in step.chunks if chunk.row >= 0]
    counts = [chunk.end - max(chunk.start, chunk.seq.request.pool_from) for chunk in pooled]
    plan.pool_starts = as_int32(
        [last + 1 - it for last, it in zip(array("i", plan.rows), counts, strict=True)]
    )
    if any(request.second_segment for request in requests):
        plan.second_segments = as_int32([request.second_segment for request in requests])


def rope_positions(plan: StepPlan, sequences: list[Sequence]) -> bytes:
    """Return `StepPlan.rope_positions` for a plan of these sequences."""
    offsets = [seq.rope_offset for seq in sequences]
    if not any(offsets):
        return b""
    query_lens = np.frombuffer(plan.query_lens, np.int32)
    ends = np.frombuffer(plan.context_lens, np.int32) + offsets
    positions = np.arange(plan.num_tokens) + (ends - query_lens.cumsum()).repeat(query_lens)
    return bytes(positions.astype(np.int32))


def carried_token(chunk: Chunk) -> int:
    """The placeholder for a token that this chunk samples or drafts, in the step planned after it."""
    return -1 - chunk.row


def count_accepted(drafts: list[int], sampled: list[int]) -> int:
    """The number of leading drafts that equal the target's sampled tokens. The rest are rejected."""
    for index, draft in enumerate(drafts):
        if draft != sampled[index]:
            return index
    return len(drafts)


def as_int32(values: list[int]) -> bytes:
    return array("i", values).tobytes()


def table_changes(sequences: list[Sequence]) -> BlockTables:
    """Take the block table entries that the ranks have not been sent.

    The plan that gets them must be launched, or else the sequences must be rolled back.
    """
    changes = []
    for seq in sequences:
        if seq.table_changes:
            for table, start, stop in seq.table_changes:
                changes.append((seq.table_row, table, start, seq.tables[table][start:stop].tobytes()))
            seq.table_changes = []
    return BlockTables(as_int32([seq.table_row for seq in sequences]), changes)


def _state_saves(chunks: list[Chunk]) -> bytes:
    """Pack the chunks' state saves as `StepPlan.state_saves`."""
    indices_and_slots = []
    first_index = 0
    for chunk in chunks:
        for position, slot in chunk.state_saves:
            indices_and_slots += [first_index + position - 1 - chunk.start, slot]
        first_index += chunk.end - chunk.start + len(chunk.drafts)
    return as_int32(indices_and_slots)


class _Layout:
    """Accumulates a step's flat token ids, and the rows of logits that it needs."""

    def __init__(self) -> None:
        self.token_ids: list[int] = []
        self.embeddings: list[tuple[int, NDArray[np.float32]]] = []
        self.rows: list[int] = []  # The logits indices, into `token_ids`.
        self.settings: list[bytes] = []  # For each row.
        self.extras: dict[int, RowExtras] = {}  # By row.
        self.late_chunks: list[Chunk] = []
        self.has_drafts = False

    def add(self, chunks: list[Chunk]) -> None:
        token_ids = self.token_ids
        rows = self.rows
        for chunk in chunks:
            seq = chunk.seq
            start = chunk.start
            end = chunk.end
            known = len(seq.tokens)
            chunk.first_row = len(rows)
            if start < seq.request.prompt_len:
                self._add_prompt_rows(chunk)
            if seq.pending:  # The step in flight is sampling this token.
                token_ids.append(carried_token(seq.pending))
                seq.later_drafts = []
            elif end == start + 1:  # Most chunks are one token, and a slice is several times slower.
                token_ids.append(seq.tokens[start])
            else:
                token_ids += seq.tokens[start:end]
            seq.planned = end
            if end < known:
                continue
            chunk.row = len(rows)
            seq.pending = chunk
            rows.append(len(token_ids) - 1)
            self.settings.append(seq.settings)
            if chunk.drafts or seq.has_extras:
                self._add_drafts_and_extras(chunk)

    def _add_prompt_rows(self, chunk: Chunk) -> None:
        """Add a prefill chunk's part of each span, and a logits row for each prompt logprob."""
        seq = chunk.seq
        first_index = len(self.token_ids)
        for span in seq.prompt.spans_in(chunk.start, chunk.end):
            if span.image:  # `ImageScheduler.pack` adds those.
                continue
            start = max(span.offset, chunk.start)
            rows = np.frombuffer(span.payload, np.float32).reshape(span.length, -1)
            in_chunk = rows[start - span.offset : chunk.end - span.offset]
            self.embeddings.append((first_index + start - chunk.start, in_chunk))
        top_logprobs = seq.request.params.prompt_logprobs
        for position in seq.prompt.scored_by(chunk.start, chunk.end):
            self.extras[len(self.rows)] = RowExtras(top_logprobs=top_logprobs, target=seq.tokens[position])
            self.rows.append(first_index + position - 1 - chunk.start)
            self.settings.append(GREEDY)

    def _add_drafts_and_extras(self, chunk: Chunk) -> None:
        seq = chunk.seq
        for draft in chunk.drafts:
            self.rows.append(len(self.token_ids))
            self.settings.append(seq.settings)
            self.token_ids.append(draft)
        self.has_drafts |= bool(chunk.drafts)
        is_ahead = chunk.end > len(seq.tokens)
        if (seq.needs_history and is_ahead) or (chunk.unsettled and seq.request.params.min_tokens):
            self.extras[chunk.row] = RowExtras()
            self.late_chunks.append(chunk)
        elif seq.has_extras:
            for count in range(1 + len(chunk.drafts)):
                self.extras[chunk.row + count] = seq.extras(chunk.drafts[:count], chunk.end + count)
