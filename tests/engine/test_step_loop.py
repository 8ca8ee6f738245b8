"""The leader and scheduler, with every feature crossed, against a naive simulation."""

from collections import Counter, defaultdict, deque
from dataclasses import asdict, replace
from random import Random

import pytest

from tests.engine.simulation import EOS, PagedRanks, limits_of, naive_view, next_token, score
from tp_engine.declarations.architecture import Branch, DraftLayerSpec, LayerSpec
from tp_engine.declarations.own_drafters import DraftModelSpec, MtpSpec
from tp_engine.engine.leader import Leader
from tp_engine.kv_cache.layout import choose_groups
from tp_engine.kv_cache.page_pool import PagePool
from tp_engine.kv_cache.spec import PagedEntries, PagedKV, PagedLatent
from tp_engine.kv_cache.state_slots import MIN_SLOTS
from tp_engine.layers.specs import MlpSpec
from tp_engine.messages import Progress, Request, RequestParams, Stats
from tp_engine.scheduler.scheduler import Scheduler
from tp_engine.scheduler.sequence import Sequence, SharedPrompt
from tp_engine.spec_decode.policy import Speculator

CONTEXT = 40
MTP = MtpSpec(DraftLayerSpec(LayerSpec((Branch("mlp", MlpSpec(1)),)), modules=None), number=0)


def is_long(tokens, limits):
    return 0 < limits.long_rope_after < len(tokens)


def naive_output(request, limits):
    tokens = list(request.tokens)
    while len(tokens) < request.max_len and (len(tokens) == request.prompt_len or tokens[-1] != EOS):
        penalised = round(request.params.frequency_penalty) * (len(tokens) - request.prompt_len)
        view = naive_view(tokens, limits, is_long(tokens, limits))
        tokens.append(next_token(view, request.seed + penalised))
    return tokens[request.prompt_len :]


def naive_scores(prompt, limits):
    return [score(naive_view(prompt[:n], limits, is_long(prompt, limits))) for n in range(1, len(prompt))]


def random_requests(random):
    """Lists of sibling choices. Prompts often share a start, and groups often hold several prompts."""
    stems = [[random.randrange(3) for _ in range(20)] for _ in range(3)]
    families = []
    id = 0
    while id < 25:
        prompt = random.choice(stems)[: random.randint(0, 20)]
        prompt += random.choices(range(3), k=random.randint(1, 3))
        is_scored = random.random() < 0.2
        common = {
            "tokens": prompt,
            "prompt_len": len(prompt),
            "max_len": random.randint(len(prompt) + (0 if is_scored else 1), CONTEXT),
            "params": RequestParams(
                prompt_logprobs=0 if is_scored else None,
                frequency_penalty=1 if random.random() < 0.1 else 0,
                priority=random.choice([0, 0, 1]),
            ),
            "stop_ids": frozenset([EOS]),
            "score_from": 1 if is_scored else None,
            "prompt_id": id,
            "group": random.choice([id, -1]),
        }
        count = random.choice([1, 1, 1, 2, 5])
        families.append([Request(id=own, seed=own % 3, **common) for own in range(id, id + count)])
        id += count
    return families


def held_pages(seq, limits):
    for pages, group in zip(seq.tables, limits.cache_groups, strict=True):
        first = max(0, seq.computed - group.window + 1) // group.page_size if group.window else 0
        assert not any(pages[:first])
        yield from pages[first:]


def with_caches(limits, kinds, random):
    """A few layers of each kind, in page tables as the planner would lay them out."""
    layers = []
    for kind in kinds:
        for _ in range(random.randint(1, 2)):
            if kind == "latent":
                layers.append(PagedLatent(32))
            elif kind == "wide":  # It gets pages of fewer tokens than the others.
                layers.append(PagedEntries(random.choice([64, 256]), "float32", window=random.randint(1, 12)))
            elif kind != "recurrent":
                layers.append(PagedKV(1, 16, window=random.randint(1, 12) if kind == "window" else 0))
    groups = choose_groups(layers, limits.page_size, "float32", CONTEXT)
    slots = MIN_SLOTS + random.choice([0, 3, 10, 40]) if "recurrent" in kinds else 0
    return replace(limits, cache_groups=tuple(random.sample(groups, len(groups))), state_slots=slots)


class Simulation:
    def __init__(self, seed, kinds, stages):
        random = self.random = Random(seed)
        limits = limits_of(random.randint(1, 6), random.randint(6, 20), CONTEXT, random.choice([1, 2, 4]))
        limits = with_caches(limits, kinds, random)
        self.limits = replace(limits, long_rope_after=random.choice([0, 0, random.randint(1, 30)]))
        drafters = [None, MTP if stages == 1 else None]
        if kinds in (["full"], ["full", "recurrent"]):  # A draft model needs every page of the first table.
            drafters.append(DraftModelSpec(vocab_size=5))
        drafter = random.choice(drafters)
        self.limits = replace(self.limits, hashes_next_token=bool(drafter and drafter.reads_next_token))
        self.pool = PagePool(
            limits.peak_pages(CONTEXT) + random.choice([0, 3, 40]), random.choice([0, 0, 2, 30])
        )
        self.reserve = random.random() < 0.25
        self.scheduler = Scheduler(
            self.limits,
            self.pool,
            Stats(),
            reuse=random.random() < 0.8,
            chunking=random.random() < 0.8,
            reserve=self.reserve,
            stages=stages,
            host_state_slots=random.choice([0, 0, 1, 8]),
        )
        speculator = Speculator(drafter, random.randint(1, 4), is_fixed=True)
        ranks = PagedRanks(self.limits, random, failure_rate=random.choice([0, 0.1, 0.3]))
        ranks.drafter = drafter
        self.messages = []
        self.leader = Leader(
            self.scheduler,
            ranks,
            self.messages.append,
            speculator=speculator if random.random() < 0.6 else None,
            overlap=random.random() < 0.5,
        )
        self.families = random_requests(random)
        self.cancelled = set()

    def run(self):
        arriving = deque(self.families)
        for _ in range(20_000):
            while arriving and self.random.random() < 0.4:
                prompt = SharedPrompt(arriving[0][0])
                for request in arriving.popleft():
                    self.scheduler.add(Sequence(request, prompt))
            open_ids = [*self.scheduler.running, *self.scheduler.waiting]
            if open_ids and self.random.random() < 0.03:
                id = self.random.choice(open_ids)
                self.cancelled.add(id)
                self.scheduler.remove(id)
            if not self.leader.is_idle:
                self.leader.step()
            elif not arriving:
                break
            self.check_pages()
        assert self.leader.is_idle

    def check_pages(self):
        held = set()
        for seq in self.scheduler.running.values():
            own = list(held_pages(seq, self.limits))
            if len(self.leader.in_flight) < (1 if self.scheduler.caches.states else 2):
                assert len(own) <= self.limits.peak_pages(seq.request.max_len)
            held.update(own)
        assert self.pool.in_use == len(held)
        if tables := self.scheduler.caches.states:
            assert tables.states.keys() == set(self.scheduler.running.values())
            slots = {slot for states in tables.states.values() for slot in states.slots.values()}
            assert tables.slots.in_use == len(slots | set(tables._pinned.values()))
            for seq, states in tables.states.items():
                assert self.leader.in_flight or {0, *states.slots} == {0, seq.computed}

    def check_results(self):
        reports = [message for message in self.messages if isinstance(message, Progress)]
        requests = {request.id: request for family in self.families for request in family}
        tokens = defaultdict(list)
        scores = defaultdict(list)  # By prompt.
        finished = []
        for progress in reports:
            for id, logprobs in progress.prompt_logprobs.items():
                scores[requests[id].prompt_id] += [logprob.value for logprob in logprobs]
            for id, token in zip(progress.ids, progress.tokens, strict=True):
                tokens[id].append(token)
            finished += [finish.id for finish in progress.finished]
            for id in [*progress.ids, *finished]:  # Nothing comes before the prompt's last score.
                assert (
                    not requests[id].score_from
                    or len(scores[requests[id].prompt_id]) + 1 == requests[id].prompt_len
                )
        assert sorted([*finished, *self.cancelled]) == list(requests)

        for id, request in requests.items():
            expected = naive_output(request, self.limits)
            assert tokens[id] == (expected[: len(tokens[id])] if id in self.cancelled else expected)
            if request.score_from and id not in self.cancelled:
                assert scores[request.prompt_id] == naive_scores(request.tokens, self.limits)
        assert self.scheduler.stats.states_in_use == 0 or self.cancelled
        self.scheduler.caches.reset_prefix_cache()
        for pool in (
            [self.pool, self.scheduler.caches.states.slots] if self.scheduler.caches.states else [self.pool]
        ):
            assert sorted(pool.allocate() for _ in range(pool.size)) == list(range(pool.size))
        has_dropped_cache = any(report.failure and "drop" in report.failure.action for report in reports)
        if self.reserve and not has_dropped_cache:
            assert self.scheduler.stats.preemptions == 0


@pytest.mark.parametrize(
    "kinds", ["full", "window", "latent window wide", "full recurrent", "full window wide latent recurrent"]
)
def test_every_feature_crossed_gives_the_naive_tokens_and_leaks_no_page_or_state(kinds):
    seen = Counter()
    for seed in range(60):
        print("seed", seed)
        simulation = Simulation(seed, kinds.split(), stages=(1, 1, 2, 1, 4)[seed % 5])
        simulation.run()
        simulation.check_results()
        seen.update(asdict(simulation.scheduler.stats))
    for name in ("preemptions", "cached_tokens", "failed_steps", "accepted_draft_tokens"):
        assert seen[name] > 30
