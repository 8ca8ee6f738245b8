"""The leader is killed at every point of a step, and its successor takes over the cache and the page record.

The stand-in ranks sample a hash of all that a token reads, so one stale read changes the answer.
"""

import dataclasses
import os
import sys
from collections import Counter, deque
from contextlib import suppress
from copy import copy
from itertools import count
from random import Random

import pytest
from msgspec.structs import replace

from tests.engine.simulation import SPOILED, PagedRanks, limits_of, naive_view, next_token
from tests.engine.test_step_loop import Simulation, naive_output, naive_scores
from tp_engine.engine.leader import Leader
from tp_engine.kv_cache.page_pool import PagePool
from tp_engine.kv_cache.record import Directory, PageRecord, record_bytes
from tp_engine.kv_cache.spec import FULL, SLIDING_WINDOW, CacheGroup
from tp_engine.messages import Failure, FailureKind, Progress, Request, RequestParams, Stats
from tp_engine.scheduler.scheduler import Scheduler
from tp_engine.scheduler.sequence import Sequence, SharedPrompt
from tp_engine.spec_decode.policy import Speculator

SEEDS = int(os.environ.get("LOST_LEADER_SEEDS", "8"))
MEMORIES = ("pool", "host", "states", "host_states")
# Whatever writes to the record, sends to the front, or gives the ranks work.
KILLABLE = [
    *(Directory.evicted, Directory.write_pending, Directory.read, Directory.erase),
    *(PageRecord.restore, PageRecord.committed, PageRecord.write_rows, PageRecord._write_tables),
    *(PageRecord.released, PageRecord.reset, Scheduler.take_over),
    *(Leader.step, Leader.report, Leader._move_pages, Leader._launch, Leader._abandon_steps),
]
CODES = {function.__code__ for function in KILLABLE}


class Killed(BaseException):
    pass


class KeptRanks(PagedRanks):
    """Ranks whose memory outlives them. Whatever they had not yet voted for is left half written."""

    def __init__(self, limits, random, failure_rate, drafter, earlier=None):
        super().__init__(limits, random, failure_rate)
        self.drafter = drafter
        for name in MEMORIES if earlier else ():
            setattr(self, name, getattr(earlier, name))
        self._voted = self._snapshot()
        self._in_flight = deque()

    def launch(self, plan, sampling):
        self._in_flight.append(None)
        super().launch(plan, sampling)

    def sample(self, sampling):
        super().sample(sampling)
        self._in_flight[-1] = self._snapshot()

    def collect(self):
        self._voted = self._in_flight.popleft() or self._voted
        return super().collect()

    def die(self):
        for name in ("states", "host_states"):
            for slot, state in getattr(self, name).items():
                if state != self._voted[name].get(slot):
                    getattr(self, name)[slot] = (SPOILED,)
        for name in ("pool", "host"):
            for page, cells in getattr(self, name).items():
                for offset, _ in cells.items() - self._voted[name].get(page, {}).items():
                    cells[offset] = (SPOILED,) * 4

    def _snapshot(self):
        return {name: {key: copy(it) for key, it in getattr(self, name).items()} for name in MEMORIES}


class Front:
    """Holds the open requests with what it has been sent for them, and replaces a leader that is killed."""

    def __init__(self, new_scheduler, new_ranks, new_speculator=lambda: None, overlap=False):
        self._new = new_scheduler, new_ranks, new_speculator, overlap
        self.requests = {}
        self.open = {}  # The output so far, by id.
        self.answers = {}
        self.scores = {}  # By prompt.
        self.failures = []
        self.resets = 0
        self.ranks = None
        self.stats = Stats()
        self.replace_leader()

    def replace_leader(self):
        new_scheduler, new_ranks, new_speculator, overlap = self._new
        if self.ranks:
            self.ranks.die()
        self.ranks = new_ranks(self.ranks)
        self.scheduler = new_scheduler(self.stats)
        self.leader = Leader(
            self.scheduler, self.ranks, self._take, speculator=new_speculator(), overlap=overlap
        )
        self._prompts = {}
        if self.resets:
            self.scheduler.reset_prefix_cache(self.resets)
        for id in self.open:
            self._send(id)

    def submit(self, request):
        self.requests[request.id] = request
        self.open[request.id] = []
        self.scores.setdefault(request.prompt_id, [])
        self._send(request.id)

    def reset_prefix_cache(self):
        self.resets += 1
        self.scheduler.reset_prefix_cache(self.resets)

    def run(self, steps=10_000):
        for _ in range(steps):
            if not self.leader.is_idle:
                self.leader.step()

    def _send(self, id):
        request = self.requests[id]
        score_from = request.score_from and 1 + len(self.scores[request.prompt_id])
        request = replace(request, tokens=request.tokens + self.open[id], score_from=score_from)
        prompt = self._prompts.setdefault(request.prompt_id, SharedPrompt(request))
        self.scheduler.add(Sequence(request, prompt))

    def _take(self, message):
        if isinstance(message, Progress):
            for id, logprobs in message.prompt_logprobs.items():
                self.scores[self.requests[id].prompt_id] += [logprob.value for logprob in logprobs]
            for id, token in zip(message.ids, message.tokens, strict=True):
                self.open[id].append(token)
            for finish in message.finished:
                self.answers[finish.id] = finish.error or self.open[finish.id]
                del self.open[finish.id]
            self.failures += [message.failure.action] if message.failure else []


def front_like(simulation, stages):
    """A front whose leaders have the settings that a simulation has drawn, and share one record."""
    limits, like, leader = simulation.limits, simulation.scheduler, simulation.leader
    host_slots = like.caches.states.slots.host_size if like.caches.states else 0
    memory = memoryview(bytearray(record_bytes(limits, like.pool.size, like.pool.host_size, host_slots)))
    drafter = leader.ranks.drafter
    return Front(
        lambda stats: Scheduler(
            limits,
            PagePool(like.pool.size, like.pool.host_size),
            stats,
            **like.caches.policy._asdict(),
            chunking=like.chunking,
            stages=stages,
            host_state_slots=host_slots,
            record_memory=memory,
        ),
        lambda earlier: KeptRanks(limits, simulation.random, leader.ranks.failure_rate / 3, drafter, earlier),
        lambda: leader.speculator and Speculator(drafter, leader.speculator.max_drafts, is_fixed=True),
        overlap=leader.max_in_flight > stages,
    )


class Killer:
    """Raises Killed before random lines. A line's chance falls as it is reached, so rare ones are hit too."""

    def __init__(self):
        self.random = Random(0)
        self.reached = Counter()
        self.kills = Counter()

    def __enter__(self):
        self._earlier = sys.gettrace()
        sys.settrace(lambda frame, *_: self._line if frame.f_code in CODES else None)

    def __exit__(self, kind, *_):
        sys.settrace(self._earlier)

    def _line(self, frame, event, _):
        if event == "line":
            line = frame.f_code, frame.f_lineno
            self.reached[line] += 1
            if self._strikes(line):
                self.kills[line] += 1
                raise Killed
        return self._line

    def _strikes(self, line):
        return self.random.random() < 0.002 + 0.5 / self.reached[line] ** 0.8


class KillerAt(Killer):
    """Raises Killed before the line of this number, counted over all that it sees."""

    def __init__(self, number):
        super().__init__()
        self._left = number

    def _strikes(self, line):
        self._left -= 1
        return self._left < 0


def run_with_kills(simulation, front, killer):
    random = simulation.random
    arriving = deque(simulation.families)
    resumed = 0
    while arriving or front.open:
        while arriving and random.random() < 0.4:
            for request in arriving.popleft():
                front.submit(request)
        if front.open and random.random() < 0.02:
            id = random.choice(list(front.open))
            del front.open[id]
            front.scheduler.remove(id)
        try:
            with killer:
                if random.random() < 0.01:
                    front.reset_prefix_cache()
                if not front.scheduler.record.is_restored and not front.leader.is_idle:
                    front.scheduler.take_over()
                    resumed += len(front.scheduler.running)
                front.run(steps=1)
        except Killed:
            front.replace_leader()
    return resumed


@pytest.mark.parametrize("kinds", ["full", "latent window wide", "full window recurrent"])
def test_no_stale_page_is_read_wherever_the_leader_dies(kinds):
    killer = Killer()
    seen = Counter()
    for seed in range(SEEDS):
        print("seed", seed)
        stages = (1, 1, 2, 1, 4)[seed % 5]
        simulation = Simulation(seed, kinds.split(), stages)
        front = front_like(simulation, stages)
        seen["resumed"] += run_with_kills(simulation, front, killer)
        for id, answer in front.answers.items():
            request = front.requests[id]
            assert answer == naive_output(request, simulation.limits)
            if request.score_from:
                assert front.scores[request.prompt_id] == naive_scores(request.tokens, simulation.limits)
        front.run()
        front.scheduler.take_over()
        front.reset_prefix_cache()
        caches = front.scheduler.caches
        for pool in [caches.pool, *([caches.states.slots] if caches.states else [])]:
            assert sorted(pool.allocate() for _ in range(pool.size)) == list(range(pool.size))
        seen.update(vars(front.stats))
    assert all(seen[it] for it in ("resumed", "preemptions", "cached_tokens", "accepted_draft_tokens"))
    assert {code for code, _ in killer.kills} == CODES
    assert all(line in killer.kills for line, count in killer.reached.items() if count > 1000)


class CountingRanks(KeptRanks):
    """They count the tokens that they compute, and fail a step that reads a spoiled value, as NaN does."""

    tokens = 0

    def launch(self, plan, sampling):
        self.tokens += plan.num_tokens
        super().launch(plan, sampling)
        if repr(SPOILED) in repr(self._forwarded[2]):
            self.outcomes[-1] = [Failure(FailureKind.NAN, 0, "not finite")]


def small_front(overlap=False, pages=200, host_pages=0, reuse=True, cache_groups=None, **caches):
    limits = limits_of(context=200, **caches)
    limits = dataclasses.replace(limits, cache_groups=cache_groups or limits.cache_groups)
    memory = memoryview(bytearray(record_bytes(limits, pages, host_pages, 0)))
    return Front(
        lambda stats: Scheduler(
            limits, PagePool(pages, host_pages), stats, reuse=reuse, record_memory=memory
        ),
        lambda earlier: CountingRanks(limits, Random(0), 0, None, earlier),
        overlap=overlap,
    )


def submit(front, prompt, new):
    id = len(front.requests)
    front.submit(Request(id, prompt, len(prompt), len(prompt) + new, RequestParams(), id, prompt_id=id))
    return id


def are_right(front):
    def expected(request):
        tokens = list(request.tokens)
        while len(tokens) < request.max_len:
            tokens.append(next_token(naive_view(tokens, front.scheduler.limits, False), request.seed))
        return tokens[request.prompt_len :]

    return front.answers == {id: expected(request) for id, request in front.requests.items()}


def test_a_kill_before_each_line_of_some_steps_changes_no_answer():
    """The steps overlap, slide windows of two page sizes, replace states, and evict to the host."""
    groups = (CacheGroup(FULL, 0, 2), CacheGroup(SLIDING_WINDOW, 1, 2), CacheGroup(SLIDING_WINDOW, 3, 1))
    for number in count():
        front = small_front(True, 18, host_pages=4, page_size=2, state_slots=6, cache_groups=groups)
        for first in range(2):
            submit(front, [first] * 3, new=6)
        front.run(steps=1)
        with suppress(Killed), KillerAt(number):
            front.run(steps=3)
            break
        front.replace_leader()
        submit(front, [0] * 4, new=1)
        front.run()
        assert are_right(front), number
    assert number > 300


CACHES = [{}, {"windows": (0, 6)}, {"state_slots": 20}]


@pytest.mark.parametrize("caches", [*CACHES, {"reuse": False}], ids=str)
@pytest.mark.parametrize("context", [13, 130])
@pytest.mark.parametrize("overlap", [False, True])
def test_open_requests_resume_with_one_token_each_at_any_context(caches, context, overlap):
    front = small_front(overlap, **caches)
    for first in range(3):
        submit(front, [first] * context, new=30)
    front.run(steps=12)
    assert all(front.open.values())
    left = sum(30 - len(output) for output in front.open.values())
    front.replace_leader()
    front.run()
    assert front.ranks.tokens == left and are_right(front)


@pytest.mark.parametrize("caches", [*CACHES, {"pages": 12, "host_pages": 20}], ids=str)
def test_a_finished_conversations_next_turn_hits_as_much_as_with_no_loss(caches):
    hits = []
    for losses in (0, 2):
        front = small_front(**caches)
        for first in range(2):
            submit(front, [first] * 30, new=8)
            front.run()
        for _ in range(losses):
            front.replace_leader()
            front.scheduler.take_over()
        submit(front, [0] * 30 + front.answers[0] + [1], new=2)
        front.run()
        assert are_right(front)
        hits.append(front.stats.cached_tokens)
    assert hits == [36, 36]


@pytest.mark.parametrize("was_carried_out", [False, True])
def test_a_reset_happens_once_even_if_its_leader_dies(was_carried_out):
    front = small_front()
    if was_carried_out:
        front.reset_prefix_cache()
    submit(front, [0] * 30, new=1)
    front.run()
    front.resets = 1
    front.replace_leader()
    submit(front, [0] * 30, new=1)
    front.run()
    assert front.stats.cached_tokens == (28 if was_carried_out else 0)


def test_a_request_that_went_on_differently_elsewhere_does_not_get_its_old_pages():
    front = small_front()
    id = submit(front, [0] * 5, new=10)
    front.run(steps=2)
    front.open[id] = [9, 9, 9]
    front.replace_leader()
    front.scheduler.take_over()
    assert not front.scheduler.running


@pytest.mark.parametrize("caches", CACHES, ids=str)
@pytest.mark.parametrize(("is_inherited", "action"), [(True, "drop the kept cache"), (False, "recompute")])
def test_a_damaged_cache_loses_no_request(caches, is_inherited, action):
    front = small_front(**caches)
    for last in range(4):
        submit(front, [0] * 20 + [last], new=20)
    front.run(steps=6)
    for cells in front.ranks.pool.values():
        cells.update(dict.fromkeys(cells, (SPOILED,)))
    front.ranks.states.update(dict.fromkeys(front.ranks.states, (SPOILED,)))
    if is_inherited:
        front.replace_leader()
    front.run()
    assert are_right(front) and action in front.failures
    assert len(front.failures) == 3 or not is_inherited
