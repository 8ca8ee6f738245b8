"""The scheduling of images, against a model of what the ranks hold."""

from collections import deque
from dataclasses import replace
from random import Random

import numpy as np
import pytest

from tp_engine.declarations.buffers import Limits
from tp_engine.declarations.vision import VisionSpec
from tp_engine.kv_cache.page_pool import PagePool
from tp_engine.kv_cache.spec import FULL, CacheGroup
from tp_engine.messages import Pixels, Request, RequestParams, Span, Stats, StepResult
from tp_engine.scheduler.scheduler import Scheduler
from tp_engine.scheduler.sequence import Sequence

MARK = 9
BUDGET = 16
SIZES = {"layers": 4, "width": 8, "mlp_width": 8, "heads": 1, "kv_heads": 1, "head_dim": 8}
VISION = VisionSpec("qwen3_vl", MARK, patch_size=1, merge_size=1, max_patches=12, **SIZES)
TOKEN_COST = VISION.layer_cost(12) // 6  # So the largest image costs 24 tokens.


def integers(packed):
    return np.frombuffer(packed, np.int32).tolist()


def scheduler_of(vision=VISION, pages=40, stages=1):
    groups = (CacheGroup(FULL, 0, 4),)
    limits = Limits(4, BUDGET, 64, 4, 0, "float32", "float32", groups, vision=vision, token_cost=TOKEN_COST)
    return Scheduler(limits, PagePool(pages), Stats(), stages=stages)


def sequence(id, parts, new_tokens=3, salt=b""):
    """Each part is a number of text tokens, or an image's (rows, columns, colour)."""
    tokens, spans = [], []
    for part in parts:
        if isinstance(part, int):
            tokens += [1] * part
            continue
        rows, columns, colour = part
        image = Pixels.of(np.full((rows, columns, 3), colour, np.uint8), [1] * 3, [0] * 3)
        spans.append(Span.of_image(len(tokens), rows * columns, image))
        tokens += [MARK] * (rows * columns)
    length = len(tokens)
    return Sequence(
        Request(
            id, tokens, length, length + new_tokens, RequestParams(), 0, cache_salt=salt, spans=tuple(spans)
        )
    )


class Ranks:
    """Follows the plans as the ranks would, and checks that each token of an image reads its own row."""

    def __init__(self, vision=VISION):
        self.vision = vision
        self.cache = {}
        self.tower = None

    def run(self, step):
        plan = step.plan
        for work in plan.tower:
            assert (work.start == 0) == (work.image is not None)
            assert work.start == 0 or self.tower == (work.key, work.start)
            self.tower = work.key, work.stop
            for index, row in enumerate(integers(work.cache_rows)):
                self.cache[row] = (work.key, index) if work.stop == self.vision.layers else None
        expected, first = {}, 0
        for chunk in step.chunks:
            for span in chunk.seq.request.spans:
                key = span.content_hash + chunk.seq.request.cache_salt
                for position in range(max(span.offset, chunk.start), min(span.end, chunk.end)):
                    expected[first + position - chunk.start] = key, position - span.offset
                assert self.vision.bidirectional == "none" or not span.offset < chunk.end < span.end
            first += chunk.end - chunk.start
        read = (
            zip(*map(integers, (plan.images.indices, plan.images.cache_rows)), strict=True)
            if expected
            else ()
        )
        assert {index: self.cache[row] for index, row in read} == expected
        assert plan.num_tokens <= BUDGET
        return StepResult([2] * plan.num_rows, {}, [])


def finish(scheduler, ranks):
    steps = []
    while step := scheduler.plan(BUDGET):
        scheduler.commit(step, ranks.run(step))
        steps.append(step)
    return steps


@pytest.mark.parametrize("seed", range(60))
def test_every_request_ends_and_reads_its_own_images_whatever_fails(seed):
    random = Random(seed)
    vision = replace(VISION, bidirectional=random.choice(["none", "all"]))
    scheduler = scheduler_of(vision, pages=random.choice([17, 60]), stages=random.choice([1, 1, 2]))
    ranks, in_flight = Ranks(vision), deque()

    def part():
        return random.choice([random.randint(1, 5), (random.randint(1, 3), 4, random.randrange(8))])

    waiting = [sequence(id, [part() for _ in range(random.randint(1, 5))]) for id in range(20)]
    for _ in range(3000):
        if waiting and random.random() < 0.3:
            scheduler.add(waiting.pop())
        if scheduler.running and random.random() < 0.02:
            scheduler.remove(random.choice(list(scheduler.running)))
        while len(in_flight) < 2:
            step = scheduler.plan(random.choice([BUDGET, BUDGET, 3]), ahead=bool(in_flight))
            if step is None:
                break
            in_flight.append((step, ranks.run(step)))
        if not in_flight:
            assert not scheduler.running and not scheduler.waiting
            if not waiting:
                return
        elif random.random() < 0.05:
            in_flight.clear()
            ranks = Ranks(vision)
            scheduler.roll_back()
        else:
            scheduler.commit(*in_flight.popleft())
    pytest.fail("Some request never ended.")


def test_another_stream_gets_a_token_in_every_step_and_the_tower_keeps_to_the_budget():
    scheduler = scheduler_of()
    scheduler.add(sequence(0, [1], new_tokens=30))
    scheduler.add(sequence(1, [2, (3, 4, 0), 1, (3, 4, 1), 1]))
    steps = finish(scheduler, Ranks())
    assert len(steps) == 30
    for step in steps:
        layers = sum(work.stop - work.start for work in step.plan.tower)
        assert step.plan.num_tokens + 6 * max(0, layers - 1) <= BUDGET
    assert max(work.stop - work.start for step in steps for work in step.plan.tower) < VISION.layers


def test_only_the_same_image_shares_a_prefix_and_it_is_encoded_once():
    scheduler = scheduler_of()
    ranks, counts = Ranks(), []
    for id, parts in enumerate([[4, (3, 4, 0), 1], [4, (3, 4, 1), 1], [4, (4, 3, 0), 1], [4, (3, 4, 0), 1]]):
        scheduler.add(sequence(id, parts))
        finish(scheduler, ranks)
        counts.append((scheduler.stats.cached_tokens, scheduler.stats.encoded_images))
    scheduler.add(sequence(4, [3, (3, 4, 1), 1]))
    finish(scheduler, ranks)
    assert counts == [(0, 1), (4, 2), (8, 3), (24, 3)]
    assert scheduler.stats.encoded_images == 3
    scheduler.add(sequence(5, [3, (3, 4, 1), 1], salt=b"another client"))
    finish(scheduler, ranks)
    assert scheduler.stats.encoded_images == 4


def test_after_a_failure_an_image_is_encoded_in_one_step_that_names_its_request():
    scheduler = scheduler_of()
    scheduler.add(sequence(7, [(3, 4, 0), 1]))
    step = scheduler.plan(BUDGET)
    assert (step.ids, step.chunks, step.plan.tower[0].stop) == ([7], [], 2)
    scheduler.roll_back()
    (work,) = scheduler.plan(BUDGET).plan.tower
    assert (work.start, work.stop) == (0, VISION.layers)
