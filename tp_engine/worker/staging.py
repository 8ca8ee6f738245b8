"""Stages the inputs of all of a step's passes for one upload, and completes them on the device.

Some inputs depend on results that the host has not seen: the tokens that the step before sampled and drafted,
how many of its drafts were accepted, and how many of this step's will be. The host plans as if every draft
were accepted. For each input that depends on the outcome, it also uploads a short row with the value for each
possible outcome, and the device picks from the row with the accepted count. So positions, slot mappings and
sampling noise are computed by one piece of code on the host, and a speculative step never waits for it.

Such a pick is a *lookup*: `buffer[target] = buffer[source + buffer[offset]]`, where all three are addresses.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tp_engine.declarations.adapters import BASE_MODEL
from tp_engine.declarations.buffers import LOOKUP_WORDS
from tp_engine.declarations.drafters import FIRST_DRAFT, LAST_ACCEPTED, SAMPLED, Chain, StepTokens
from tp_engine.declarations.shapes import Shape
from tp_engine.messages import ROW_SETTINGS, CatchUp, Drafting, StepPlan
from tp_engine.worker.inputs import Indices, Inputs, Tokens, words
from tp_engine.worker.passes import Pass
from tp_engine.worker.sampler import noise_of


class Lookups:
    """A batch of lookups, which the device performs all at once."""

    def __init__(self) -> None:
        self.parts: list[Indices] = []

    def add(self, targets: Indices, sources: Indices, offsets: Indices | int) -> None:
        """Add a lookup for each of `targets`. The other two arrays are broadcast to its shape."""
        part = np.empty((3, *targets.shape), np.int32)
        part[0] = targets
        part[1] = sources
        part[2] = offsets
        self.parts.append(part.reshape(3, -1))

    def stage(self, inputs: Inputs) -> slice | None:
        """Stage the targets as int64, which torch needs to write by index, and then the rest as int32."""
        if not self.parts:
            return None
        targets, sources, offsets = np.concatenate(self.parts, axis=1)
        return inputs.append(np.concatenate([targets.astype(np.int64).view(np.int32), sources, offsets]))


class Tails(NamedTuple):
    """The end of each sequence's part of a step: its last token that is not a draft, and then its drafts."""

    drafts: Indices  # [sequences]: how many drafts it verifies
    token: Indices  # [sequences]: that token's index in the step
    row: Indices  # [sequences]: that token's logits row, if it has one
    position: Indices  # [sequences]: that token's position, if all the drafts in flight are accepted

    @classmethod
    def of(cls, plan: StepPlan) -> "Tails":
        drafts = words(plan.draft_counts) if plan.draft_counts else np.zeros(plan.num_sequences, np.int32)
        token = words(plan.query_lens).cumsum() - 1 - drafts
        return cls(drafts, token, words(plan.rows).searchsorted(token), words(plan.context_lens) - 1 - drafts)

    def tokens_of(self, sequences: Indices) -> tuple[Indices, Indices]:
        """List the tokens of these sequences' tails, each as its sequence and its place in the tail."""
        places = np.arange(1 + self.drafts.max())
        which, place = np.nonzero(places <= self.drafts[sequences, None])
        return sequences[which], place


class Reachable:
    """The staged inputs for every position that each of a step's sequences may reach.

    Each kind of input has a table of [sequences, width]. Column 0 is the position of the sequence's tail if
    all its drafts in flight are rejected, so a count of accepted drafts is an offset into the row.
    """

    def __init__(self, inputs: Inputs, plan: StepPlan, lowest: Indices, width: int, seeds: Indices | None):
        """`lowest` has each sequence's position for column 0. Without `seeds`, all rows are greedy."""
        self.inputs = inputs
        self.width = width
        self.size = len(lowest) * width
        ends = words(plan.context_lens).copy()  # From there on, a sequence may have no pages.
        if plan.drafting:
            ends[words(plan.drafting.sequences)] = words(plan.drafting.ends)
        positions = lowest[:, None] + np.arange(width)
        clamped = np.minimum(positions, ends[:, None] - 1)
        per_token = inputs.at_positions(plan, np.arange(len(lowest))[:, None], clamped)
        for name, values in per_token.items():
            if name.startswith("slots."):
                values[positions != clamped] = -1
        self.names = list(per_token)
        self.per_token = inputs.append(np.array(list(per_token.values()), np.int32)).start
        self.context_lens = inputs.append(clamped.astype(np.int32) + 1).start
        self.noise = None  # The low words of the noise, and then the high ones.
        if seeds is not None:
            halves = noise_of(seeds[:, None], positions).view(np.int32).reshape(-1, 2).T
            self.noise = inputs.append(np.ascontiguousarray(halves)).start

    def place_tokens(
        self, lookups: Lookups, shape: Shape, tokens: Indices, cells: Indices, offsets: Indices
    ) -> None:
        """Give these tokens of a forward their positions and slots. A cell is sequence * width + column."""
        sections = self.inputs.forward_sections(shape)
        starts = np.array([[sections[name].start] for name in self.names])
        tables = self.per_token + self.size * np.arange(len(self.names))[:, None]
        lookups.add(starts + tokens, tables + cells, offsets)

    def end_contexts(
        self, lookups: Lookups, shape: Shape, sequences: Indices, cells: Indices, offsets: Indices
    ) -> None:
        """Give these sequences of a forward their context lengths, from the cells of their last tokens."""
        start = self.inputs.forward_sections(shape)["context_lens"].start
        lookups.add(start + sequences, self.context_lens + cells, offsets)

    def give_noise(
        self, lookups: Lookups, head_rows: int, rows: Indices, cells: Indices, offsets: Indices
    ) -> None:
        """Give these rows of a head the sampling noise of their positions."""
        if self.noise is not None:
            half = np.arange(2)[:, None]
            start = self.inputs.head_sections(head_rows)["noise"].start
            lookups.add(start + 2 * rows + half, self.noise + self.size * half + cells, offsets)


class LaterPass(NamedTuple):
    """How to put a drafter's pass's inputs in place, once the pass before it is done with them."""

    block: slice  # The staged inputs, as far as the host knows them.
    place: slice  # Where they are copied to.
    lookups: slice | None


@dataclass(slots=True)
class StagedStep:
    """Says where the parts of a step's upload are, and keeps what the next step needs to know of it."""

    plan: StepPlan
    end_of_inputs: int  # All the lookups' targets lie below this address.
    tails: Tails | None = None  # Only a speculative step has them.
    state_saves: Indices | None = None  # [tokens]: the slot of the state after each token
    comparisons: slice | None = None  # The addresses of the drafts, and of the tokens that they must equal.
    was_unsettled: bool = False  # Whether its positions depend on what the step before accepts.
    chain_start: slice | None = None  # The lookups that fill the first two places of the chains.
    later: list[LaterPass] = field(default_factory=list)


class Stager:
    """Stages and uploads each of a rank's steps, and runs their lookups and their acceptance of drafts."""

    def __init__(self, inputs: Inputs, scratch: Tensor, adapter_ids: Tensor | None) -> None:
        self.inputs = inputs
        self.adapter_ids = adapter_ids  # [tokens, 1], if the model has LoRA adapters
        self.scratch = scratch  # int32
        self.address: dict[str, int] = {name: section.start for name, section in inputs.results.items()}
        self.zero = self.address["zero_and_one"]
        inputs.result("zero_and_one")[1:].fill_(1)
        self.accepted = inputs.result("accepted")
        self.advance = inputs.result("advance")
        self.guessed = inputs.result("guessed")
        self.chain = inputs.result("chain")
        self.previous: StagedStep | None = None

    def load(self, plan: StepPlan, passes: list[Pass], settings: bytes | None, is_last: bool) -> StagedStep:
        """Upload all of a step's inputs, and put those of the model's pass in place.

        `settings` is None on a rank that does not sample, and `is_last` says whether its stage has the head.
        """
        inputs = self.inputs
        model, *later = passes
        assert model.forward is not None
        shape = model.forward.shape
        end_of_inputs = max([inputs.span(0, it.forward.shape).stop for it in passes if it.forward])
        inputs.begin(end_of_inputs)
        step = StagedStep(plan, end_of_inputs)
        by_row = np.frombuffer(settings, ROW_SETTINGS) if settings and is_last else None
        has_noise = by_row is not None and bool(by_row["temperature"].any())
        before = self.previous if plan.carries_tokens else None
        self.previous = step

        lookups = Lookups()
        if is_last and (plan.draft_counts or plan.drafting or (before and before.tails)):
            speculation = _Speculation(self, step, before, passes, by_row, has_noise)
            speculation.stage_later_passes(later)
            speculation.stage_comparisons(shape)
            if before:
                speculation.carry(lookups, before, shape, model.head_rows)
        elif before:
            ids = words(plan.token_ids)
            carried = np.flatnonzero(ids < 0)
            start = inputs.forward_sections(shape)["token_ids"].start
            lookups.add(start + carried, self.address["sampled"] - 1 - ids[carried], self.zero)

        positions = inputs.stage_model(plan, shape)
        if plan.state_sources and plan.draft_counts:
            step.state_saves = inputs.staged[inputs.forward_sections(shape)["state_saves"]].copy()
        if model.head_rows:
            rows = words(plan.rows)
            inputs.stage_head(model.head_rows, rows, by_row)
            if by_row is not None and has_noise:
                inputs.stage_noise(model.head_rows, noise_of(by_row["seed"], positions[rows]))
        staged_lookups = lookups.stage(inputs)
        adapters = None if self.adapter_ids is None else inputs.append(_adapter_ids(plan))
        inputs.upload(model.head_rows)
        if adapters and self.adapter_ids is not None:  # Padding keeps an earlier step's, which does no harm.
            self.adapter_ids.view(-1)[: plan.num_tokens].copy_(inputs.buffer[adapters])
        self._look_up(step, staged_lookups)
        return step

    def accept(self, step: StagedStep) -> None:
        """Count each sequence's accepted drafts: the leading ones that equal the model's sampled tokens."""
        if step.comparisons is None:
            return
        sequences = step.plan.num_sequences
        addresses = self.inputs.buffer[step.comparisons]
        compared = self.scratch[: len(addresses)]
        torch.index_select(self.inputs.buffer, 0, addresses, out=compared)
        drafts, sampled = compared.view(2, sequences, len(addresses) // (2 * sequences))
        accepted = self.accepted[:sequences]
        torch.sum(drafts.eq_(sampled).cumprod_(1), 1, dtype=torch.int32, out=accepted)
        if step.was_unsettled and step.later:
            self.advance[:sequences].add_(accepted)
        self._look_up(step, step.chain_start)

    def prepare(self, step: StagedStep, later: LaterPass) -> None:
        """Put the inputs of one of the drafter's passes in place."""
        buffer = self.inputs.buffer
        buffer[later.place].copy_(buffer[later.block])
        self._look_up(step, later.lookups)

    def keep_drafts(self, drafting: Drafting, first: int, count: int) -> None:
        """Add the `count` drafts that a head has just sampled to the chains, up to the length wanted."""
        sequences = drafting.num_sequences
        kept = min(count, drafting.length - first) * sequences
        start = (FIRST_DRAFT + first) * sequences
        self.chain[start : start + kept].copy_(self.guessed[:kept])

    def drafts(self, drafting: Drafting) -> Tensor:
        """Return the step's new drafts, [length, drafting sequences]."""
        sequences = drafting.num_sequences
        places = self.chain[: (FIRST_DRAFT + drafting.length) * sequences].view(-1, sequences)
        return places[FIRST_DRAFT:]

    def _look_up(self, step: StagedStep, lookups: slice | None) -> None:
        if lookups is None:
            return
        buffer = self.inputs.buffer
        count = (lookups.stop - lookups.start) // LOOKUP_WORDS
        targets, sources, offsets = buffer[lookups].split([2 * count, count, count])
        values = self.scratch[:count]
        torch.index_select(buffer, 0, offsets, out=values)
        torch.index_select(buffer, 0, sources.add_(values), out=values)
        buffer[: step.end_of_inputs].index_copy_(0, targets.view(torch.int64), values)


def _adapter_ids(plan: StepPlan) -> Indices:
    by_sequence = np.array(plan.adapters or [BASE_MODEL] * plan.num_sequences, np.int32)
    return by_sequence.repeat(words(plan.query_lens))


class _Speculation:
    """Stages the parts of a step that exist only because it, or the step before, has drafts."""

    def __init__(
        self,
        stager: Stager,
        step: StagedStep,
        before: StagedStep | None,
        passes: list[Pass],
        settings: Indices | None,
        has_noise: bool,
    ) -> None:
        plan = step.plan
        self.inputs = stager.inputs
        self.address: dict[str, int] = stager.address
        self.zero = stager.zero
        self.step = step
        self.plan = plan
        self.tails = step.tails = Tails.of(plan)
        self.settings = None  # Each sequence's. They mean nothing for one that does not sample.
        if settings is not None:
            self.settings = settings[np.minimum(self.tails.row, len(settings) - 1)]

        # The sequences that the step before is sampling for, with their rows and their indices in it.
        carried_rows = -1 - words(plan.token_ids)[self.tails.token]
        self.carried = np.flatnonzero(carried_rows >= 0)
        self.carried_rows = carried_rows[self.carried]
        self.earlier = self.carried  # It is replaced below, unless the step before had no drafts.
        self.unsettled = np.zeros(plan.num_sequences, np.int32)  # Each sequence's drafts in flight.
        self.accepted_before = np.full(plan.num_sequences, self.zero)  # The address of that count.
        if before and before.tails:
            tokens = words(before.plan.rows)[self.carried_rows]
            self.earlier = before.tails.token.searchsorted(tokens)
            if before.plan.draft_counts:
                self.unsettled[self.carried] = before.tails.drafts[self.earlier]
                self.accepted_before[self.carried] = self.address["accepted"] + self.earlier
                step.was_unsettled = bool(self.unsettled.any())

        self.reachable = None
        chains = [it.tokens for it in passes if isinstance(it.tokens, Chain)]
        ahead = max([sum(it.drafts for it in passes), *(it.position + it.length - 1 for it in chains)])
        if step.was_unsettled or ahead:
            width = 1 + int((self.unsettled + self.tails.drafts).max()) + ahead
            seeds = self.settings["seed"] if self.settings is not None and has_noise else None
            self.reachable = Reachable(self.inputs, plan, self.tails.position - self.unsettled, width, seeds)

    def carry(self, lookups: Lookups, before: StagedStep, shape: Shape, head_rows: int) -> None:
        """Fill in the tokens that come from the step before, and correct for the drafts that it rejects."""
        tails = self.tails
        sections = self.inputs.forward_sections(shape)
        token_ids = sections["token_ids"].start
        carried = self.carried
        offsets = self.accepted_before[carried]
        lookups.add(token_ids + tails.token[carried], self.address["sampled"] + self.carried_rows, offsets)

        sequences, places = tails.tokens_of(carried)
        tokens = tails.token[sequences] + places
        if (drafting := before.plan.drafting) and drafting.length:
            is_drafted = (places > 0) & (words(self.plan.token_ids)[tokens] < 0)
            earlier = self.earlier[carried.searchsorted(sequences[is_drafted])]
            cells = (SAMPLED + places[is_drafted]) * drafting.num_sequences
            cells += words(drafting.sequences).searchsorted(earlier)
            lookups.add(token_ids + tokens[is_drafted], self.address["chain"] + cells, self.zero)

        if not self.step.was_unsettled:
            return
        assert self.reachable is not None and before.tails is not None
        width = self.reachable.width
        cells = sequences * width + places
        token_offsets = self.accepted_before[sequences]
        self.reachable.place_tokens(lookups, shape, tokens, cells, token_offsets)
        self.reachable.end_contexts(lookups, shape, carried, carried * width + tails.drafts[carried], offsets)
        self.reachable.give_noise(lookups, head_rows, tails.row[sequences] + places, cells, token_offsets)
        if before.state_saves is not None:
            saves = self.inputs.append(before.state_saves).start + before.tails.token[self.earlier]
            lookups.add(sections["state_sources"].start + carried, saves, offsets)
        if self.step.later:
            every_sequence = np.arange(self.plan.num_sequences)
            lookups.add(self.address["advance"] + every_sequence, self.accepted_before, self.zero)

    def stage_comparisons(self, shape: Shape) -> None:
        """Stage the address of each draft, and of the sampled token that it must equal: [2, sequences, most].

        A sequence with fewer drafts than the others has its row filled with comparisons of 0 with 1.
        """
        tails = self.tails
        places = np.arange(max(1, tails.drafts.max()))
        is_draft = places < tails.drafts[:, None]
        token_ids = self.inputs.forward_sections(shape)["token_ids"].start
        drafts = np.where(is_draft, token_ids + tails.token[:, None] + 1 + places, self.zero)
        sampled = np.where(is_draft, self.address["sampled"] + tails.row[:, None] + places, self.zero + 1)
        self.step.comparisons = self.inputs.append(np.array([drafts, sampled], np.int32))

        drafting = self.plan.drafting
        if drafting and drafting.length:
            sequences = words(drafting.sequences)
            offsets = self.address["accepted"] + sequences
            lookups = Lookups()
            lookups.add(self._chain(drafting, LAST_ACCEPTED), token_ids + tails.token[sequences], offsets)
            lookups.add(
                self._chain(drafting, SAMPLED), self.address["sampled"] + tails.row[sequences], offsets
            )
            self.step.chain_start = lookups.stage(self.inputs)

    def stage_later_passes(self, passes: list[Pass]) -> None:
        """Stage each of the drafter's passes where its inputs belong, and set a copy of them aside."""
        inputs = self.inputs
        drafting = self.plan.drafting
        first_draft = 0
        for it in passes:
            assert drafting is not None
            lookups = Lookups()
            place = inputs.span(it.head_rows, None)
            if it.forward:
                place = slice(place.start, self._stage_forward(lookups, drafting, it, it.forward.shape))
            if it.head:
                self._stage_head(lookups, drafting, it, first_draft)
                first_draft += it.drafts
            block = inputs.append(inputs.staged[place])
            self.step.later.append(LaterPass(block, place, lookups.stage(inputs)))

    def _stage_forward(self, lookups: Lookups, drafting: Drafting, it: Pass, shape: Shape) -> int:
        """Stage the inputs in which a forward differs from the one before, and return where they end."""
        inputs = self.inputs
        token_ids = inputs.forward_sections(shape)["token_ids"]
        match it.tokens:
            case StepTokens.NEXT:
                self._stage_next_tokens(lookups, drafting, token_ids)
                return int(token_ids.stop)
            case CatchUp(ids, query_lens, context_lens, sequences):
                tokens = Tokens(words(ids), words(query_lens), words(context_lens), words(sequences))
                inputs.stage_forward(self.plan, tokens, shape)
            case Chain():
                self._stage_chain(lookups, drafting, it.tokens, shape)
            case _:
                return int(token_ids.start)
        return int(inputs.span(0, shape).stop)

    def _stage_next_tokens(self, lookups: Lookups, drafting: Drafting, token_ids: slice) -> None:
        """Replace each of the step's tokens with the one that follows it, in the prompt or as sampled."""
        ids = words(self.plan.token_ids)
        next_ids = words(drafting.next_ids)
        staged = self.inputs.staged[token_ids]
        staged[: len(ids) - 1] = ids[1:]
        staged[len(ids) - 1 :] = 0
        staged[self.tails.token] = next_ids
        sequences, places = self.tails.tokens_of(np.flatnonzero(next_ids < 0))
        if len(sequences):
            targets = token_ids.start + self.tails.token[sequences] + places
            lookups.add(targets, self.address["sampled"] + self.tails.row[sequences] + places, self.zero)

    def _stage_chain(self, lookups: Lookups, drafting: Drafting, chain: Chain, shape: Shape) -> None:
        assert self.reachable is not None
        sequences = words(drafting.sequences)
        count = len(sequences)
        ids = np.tile([0] * len(chain.places) + list(chain.fillers), count)
        lens = np.full(count, chain.length)
        self.inputs.stage_forward(self.plan, Tokens(ids, lens, lens, sequences), shape)

        firsts = np.arange(count) * chain.length
        token_ids = self.inputs.forward_sections(shape)["token_ids"].start
        for index, place in enumerate(chain.places):
            lookups.add(token_ids + firsts + index, self._chain(drafting, place), self.zero)
        offsets = self._advance(sequences)
        cells = (sequences * self.reachable.width + chain.position)[:, None] + np.arange(chain.length)
        tokens = np.arange(len(ids))
        self.reachable.place_tokens(lookups, shape, tokens, cells.reshape(-1), offsets.repeat(chain.length))
        self.reachable.end_contexts(lookups, shape, np.arange(count), cells[:, -1], offsets)

    def _stage_head(self, lookups: Lookups, drafting: Drafting, it: Pass, first_draft: int) -> None:
        """Stage a head whose rows are each sequence's first draft, then each one's second, and so on.

        A draft is sampled with the settings and the noise that the model will use at its position.
        """
        assert self.reachable is not None
        inputs = self.inputs
        count = drafting.num_sequences
        numbers, which = np.divmod(np.arange(it.drafts * count), count)
        sequences = words(drafting.sequences)[which]
        rows = np.arange(len(sequences))
        settings = None if self.settings is None else self.settings[sequences]
        if isinstance(it.tokens, Chain):
            inputs.stage_head(it.head_rows, (which + 1) * it.tokens.length - it.drafts + numbers, settings)
        else:  # The last accepted token is somewhere in the sequence's tail.
            inputs.stage_head(it.head_rows, rows, settings)
            tail_tokens = self.tails.token[sequences, None] + np.arange(1 + self.tails.drafts.max())
            sources = inputs.append(tail_tokens.astype(np.int32)).start + rows * tail_tokens.shape[1]
            targets = inputs.head_sections(it.head_rows)["rows"].start + rows
            lookups.add(targets, sources, self.address["accepted"] + sequences)
        cells = sequences * self.reachable.width + 1 + first_draft + numbers
        self.reachable.give_noise(lookups, it.head_rows, rows, cells, self._advance(sequences))

    def _chain(self, drafting: Drafting, place: int) -> Indices:
        """The address of each drafting sequence's token at this place in its chain."""
        count = drafting.num_sequences
        return self.address["chain"] + place * count + np.arange(count)

    def _advance(self, sequences: Indices) -> Indices:
        """The address of each sequence's accepted drafts, counted over this step and the one before."""
        return self.address["advance" if self.step.was_unsettled else "accepted"] + sequences
