"""Stand-in ranks for the leader and scheduler, with tiny pages and a tiny vocabulary.

They keep a real paged cache of token ids, and sample a hash of whatever a row reads through its page tables.
A recurrent state is all the tokens that it has seen. So a wrong, stale or shared page or slot changes the
output.
"""

from collections import defaultdict, deque
from copy import copy
from itertools import accumulate
from random import Random
from types import SimpleNamespace

import numpy as np
from msgspec import structs

from tp_engine.declarations.buffers import Limits
from tp_engine.engine.leader import Leader
from tp_engine.kv_cache.page_pool import PagePool
from tp_engine.kv_cache.spec import FULL, SLIDING_WINDOW, CacheGroup
from tp_engine.messages import (
    ROW_SETTINGS,
    Failure,
    FailureKind,
    Logprob,
    Progress,
    Request,
    RequestParams,
    Stats,
    StepResult,
)
from tp_engine.scheduler.scheduler import Scheduler
from tp_engine.scheduler.sequence import Sequence, SharedPrompt
from tp_engine.scheduler.step import as_int32, count_accepted

EOS = 4
SPOILED = -7  # What a failed step writes.


def limits_of(batch=8, tokens=64, context=64, page_size=4, windows=(0,), **others):
    groups = tuple(CacheGroup(SLIDING_WINDOW if window else FULL, window, page_size) for window in windows)
    return Limits(
        max_batch_size=batch,
        max_num_tokens=tokens,
        max_seq_len=context,
        page_size=page_size,
        draft_tokens=4,
        activation_dtype="float32",
        kv_dtype="float32",
        cache_groups=groups,
        **others,
    )


def attended(window, length):
    """The positions that the last of `length` tokens reads."""
    return range(max(0, length - window) if window else 0, length)


def naive_view(tokens, limits, is_long):
    """What the last token reads, with no pages."""
    state = tuple(tokens) if limits.state_slots else ()
    return state + tuple(
        (table, position, tokens[position], is_long)
        for table, group in enumerate(limits.cache_groups)
        for position in attended(group.window, len(tokens))
    )


def score(view):
    return float(hash(view) % 1000)


def next_token(view, seed):
    draw = hash((seed, view)) % 40
    if draw == 0:
        return EOS
    return draw % 2 if draw < 30 else draw % 4


class PagedRanks:
    def __init__(self, limits, random=None, failure_rate=0):
        self.limits = limits
        self.random = random or Random(0)
        self.failure_rate = failure_rate
        self.pool = defaultdict(dict)
        self.tables = defaultdict(dict)  # By (row, table), and then by entry.
        self.entries_sent = 0
        self.host = {}
        self.states = {}
        self.host_states = {}
        self.outcomes = deque()
        self.sampled = []
        self.drafter = None
        self.draft_pool = defaultdict(dict)  # A draft model's.
        self.scored_rows = 0

    def run(self, command):
        for to_host, page, host_page, is_state in command.moves:
            if self.random.random() < self.failure_rate / 8:
                return [Failure(FailureKind.ERROR, 0, "a copy failed")]
            pool, host = (self.states, self.host_states) if is_state else (self.pool, self.host)
            if to_host:
                host[host_page] = copy(pool[page])
            else:
                pool[page] = copy(host[host_page])
        return []

    def launch(self, plan, sampling):
        fails = self.random.random() < self.failure_rate or (plan.carries_tokens and self._before.has_failed)
        plan = self._settled(plan) if plan.carries_tokens else plan
        places = self._write(plan, fails)
        states = self._recur(plan, fails)
        views = [states[row] + self._read(*places[row]) for row in words(plan.rows)]
        self._forwarded = plan, places, views, fails
        self.outcomes.append(None)
        if not plan.samples_later:
            self.sample(sampling)

    def sample(self, sampling):
        plan, places, views, fails = self._forwarded
        seeds = np.frombuffer(sampling.settings, ROW_SETTINGS)["seed"].tolist()
        for row, extras in sampling.extras.items():
            if extras.edits is not None:  # What penalties subtract in all tells how much output they saw.
                seeds[row] -= round(extras.edits.addends.sum())
        self.sampled = [next_token(view, seed) for view, seed in zip(views, seeds, strict=True)]
        logprobs = {row: Logprob(score(views[row]), []) for row in sampling.extras}
        self.scored_rows += sum(extras.target is not None for extras in sampling.extras.values())
        failure = Failure(self.random.choice([FailureKind.ERROR, FailureKind.OOM]), 1, "injected")
        drafts = self._accept_and_draft(plan, places, fails)
        self.outcomes[-1] = [failure] if fails else StepResult(self.sampled, logprobs, drafts)

    def collect(self):
        return self.outcomes.popleft()

    def _settled(self, plan):
        """The plan as it would have been with the results of the step before in hand."""
        token_ids = words(plan.token_ids)
        context_lens = words(plan.context_lens)
        rope_positions = words(plan.rope_positions)
        sources = words(plan.state_sources)
        first = 0
        for index, length in enumerate(words(plan.query_lens)):
            if token_ids[first] < 0:
                chain, rejected, state = self._before.by_row[-1 - token_ids[first]]
                context_lens[index] -= rejected
                sources[index : index + 1] = [state] if sources else []
                for place in range(length):
                    if token_ids[first + place] < 0:
                        token_ids[first + place] = chain[place]
                    if rope_positions:
                        rope_positions[first + place] -= rejected
            first += length
        return structs.replace(
            plan,
            token_ids=as_int32(token_ids),
            context_lens=as_int32(context_lens),
            rope_positions=as_int32(rope_positions),
            state_sources=as_int32(sources),
        )

    def _accept_and_draft(self, plan, places, fails):
        """Keep what the next step may carry over, and return the drafts, which are random."""
        token_ids = words(plan.token_ids)
        rows = words(plan.rows)
        saves = dict(zip(words(plan.state_saves)[::2], words(plan.state_saves)[1::2], strict=True))
        counts = words(plan.draft_counts) or [0] * plan.num_sequences
        ends = list(accumulate(words(plan.query_lens)))
        drafting = plan.drafting
        if drafting and drafting.next_ids:
            next_ids = [*token_ids[1:], None]
            for end, count, next_id in zip(ends, counts, words(drafting.next_ids), strict=True):
                for token in range(end - 1 - count, end):
                    next_ids[token] = self.sampled[rows.index(token)] if next_id < 0 else next_id
            for (tables, position), next_id in zip(places, next_ids, strict=True):
                page, offset = self._slot(tables, position)
                self.pool[page]["next", offset] = SPOILED if fails else next_id
        if drafting and (catch_up := drafting.catch_up):
            ids = iter(words(catch_up.token_ids))
            lens = zip(words(catch_up.query_lens), words(catch_up.context_lens), strict=True)
            for index, (length, end) in zip(words(catch_up.sequences), lens, strict=True):
                for position in range(end - length, end) if not fails else ():
                    page, offset = self._slot(places[ends[index] - 1][0], position)
                    self.draft_pool[page][offset] = next(ids)

        self._before = SimpleNamespace(has_failed=fails, by_row={})
        draft_ends = (
            dict(zip(words(drafting.sequences), words(drafting.ends), strict=True)) if drafting else {}
        )
        all_drafts = []
        for index, (end, count) in enumerate(zip(ends, counts, strict=True)):
            first = end - 1 - count
            if first not in rows:
                continue
            row = rows.index(first)
            accepted = count_accepted(token_ids[first + 1 : end], self.sampled[row : row + count])
            chain = [self.sampled[row + accepted]]
            if index in draft_ends:
                all_drafts.append(self.random.choices([0, 1], k=drafting.length))
                chain += all_drafts[-1]
                if not fails and not any(isinstance(outcome, list) for outcome in self.outcomes):
                    self._check_drafter(*places[first + accepted], chain, draft_ends[index])
            self._before.by_row[row] = chain, count - accepted, saves.get(first + accepted)
        return all_drafts

    def _check_drafter(self, tables, last, chain, end):
        """The drafter's KV must match the sequence's tokens, wherever its pages came from."""
        positions = attended(self.limits.cache_groups[0].window, last + 1)
        slots = [self._slot(tables, position) for position in positions]
        tokens = [self.pool[page][offset][2] for page, offset in slots]
        if self.drafter.reads_next_token:
            assert [self.pool[page]["next", offset] for page, offset in slots] == [*tokens[1:], chain[0]]
            return
        assert [self.draft_pool[page][offset] for page, offset in slots[:-1]] == tokens[:-1]
        for position, token in zip(range(last, end), [tokens[-1], *chain[:-1]], strict=False):
            page, offset = self._slot(tables, position)
            self.draft_pool[page][offset] = token

    def _slot(self, tables, position):
        entry, offset = divmod(position, self.limits.cache_groups[0].page_size)
        return tables[0][entry], offset

    def _write(self, plan, fails):
        """Store each token in every table, and return its tables and its position."""
        limits = self.limits
        query_lens = words(plan.query_lens)
        rows = words(plan.tables.rows)
        assert len(set(rows)) == len(rows) and all(0 <= row < limits.max_batch_size for row in rows)
        for row, table, first, packed in plan.tables.changes:
            pages = words(packed)
            assert first + len(pages) <= limits.cache_groups[table].pages_for(limits.max_seq_len)
            self.tables[row, table].update(enumerate(pages, first))
            self.entries_sent += len(pages)
        assert plan.num_tokens == sum(query_lens) <= limits.max_num_tokens
        assert plan.num_sequences <= limits.max_batch_size
        token_ids = iter(words(plan.token_ids))
        rope_positions = words(plan.rope_positions)
        places = []
        for index, length in enumerate(words(plan.context_lens)):
            tables = [self.tables[rows[index], table] for table in range(len(limits.cache_groups))]
            for position in range(length - query_lens[index], length):
                token = next(token_ids)
                rope_offset = rope_positions[len(places)] - position if len(rope_positions) else 0
                assert rope_offset in (0, limits.long_rope_after)
                for table, pages in enumerate(tables):
                    entry, offset = divmod(position, limits.cache_groups[table].page_size)
                    value = (table, position, SPOILED if fails else token, bool(rope_offset))
                    self.pool[pages[entry]][offset] = value
                places.append((tables, position))
        return places

    def _recur(self, plan, fails):
        """Return the state after each token, and save those that the plan asks for."""
        if not self.limits.state_slots:
            return [()] * plan.num_tokens
        token_ids = iter(words(plan.token_ids))
        sources = words(plan.state_sources)
        states = []
        for source, length in zip(sources, words(plan.query_lens), strict=True):
            state = self.states[source] if source >= 0 else ()
            for _ in range(length):
                state += (next(token_ids),)
                states.append(state)
        saves = words(plan.state_saves)
        slots = saves[1::2]
        assert len(set(slots) - set(sources)) == len(slots)
        for place, slot in zip(saves[::2], slots, strict=True):
            assert 0 <= slot < self.limits.state_slots
            self.states[slot] = (SPOILED,) if fails else states[place]
        return states

    def _read(self, tables, last):
        return tuple(
            self.pool[pages[position // group.page_size]][position % group.page_size]
            for pages, group in zip(tables, self.limits.cache_groups, strict=True)
            for position in attended(group.window, last + 1)
        )


def words(packed):
    return np.frombuffer(packed, np.int32).tolist()


class World:
    """A leader on stand-in ranks that never fail, with a record of what it has reported."""

    def __init__(self, limits, pages, host_pages=0, overlap=False, **switches):
        self.pool = PagePool(pages, host_pages)
        self.stats = Stats()
        self.scheduler = Scheduler(limits, self.pool, self.stats, **switches)
        self.ranks = PagedRanks(limits)
        self.leader = Leader(self.scheduler, self.ranks, self._record, overlap=overlap)
        self.token_steps = defaultdict(list)  # By id: the step in which each token came.
        self.finished = []
        self.errors = {}
        self._next_id = 0

    def submit(self, prompt, new=1, n=1, params=None, **fields):
        """Add a request's choices, and return their ids."""
        ids = range(self._next_id, self._next_id + n)
        self._next_id += n
        length = len(prompt)
        params = params or RequestParams()
        requests = [
            Request(id, prompt, length, length + new, params, id, group=ids[0], **fields) for id in ids
        ]
        shared = SharedPrompt(requests[0])
        for request in requests:
            self.scheduler.add(Sequence(request, shared))
        return ids

    def run(self, steps=10_000):
        for _ in range(steps):
            if not self.leader.is_idle:
                self.leader.step()

    def _record(self, message):
        if isinstance(message, Progress):
            for id in message.ids:
                self.token_steps[id].append(self.stats.steps)
            self.finished += [finish.id for finish in message.finished]
            self.errors |= {finish.id: finish.error for finish in message.finished if finish.error}
