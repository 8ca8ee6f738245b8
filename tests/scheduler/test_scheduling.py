"""What the scheduler promises beyond right tokens: reuse, few pages, and fair shares. Time is in steps."""

from itertools import pairwise

import pytest

from tests.engine.simulation import World, limits_of
from tp_engine.messages import RequestParams


def cached_tokens(world, *prompts, **fields):
    before = world.stats.cached_tokens
    for prompt in prompts:
        world.submit(prompt, **fields)
    world.run()
    return world.stats.cached_tokens - before


@pytest.mark.parametrize("windows", [(0,), (0, 5), (5,)])
def test_requests_that_arrive_together_compute_their_prefix_once(windows):
    world = World(limits_of(windows=windows), pages=64)
    assert cached_tokens(world, *([1] * 12 + [own] for own in range(4))) == 3 * 12


def test_a_whole_prompt_hit_recomputes_only_its_last_page():
    world = World(limits_of(), pages=64)
    assert [cached_tokens(world, [1] * 12) for _ in range(2)] == [0, 8]


def test_tenants_do_not_see_each_others_prefixes():
    world = World(limits_of(), pages=64)
    assert [cached_tokens(world, [1] * 13, cache_salt=salt) for salt in (b"a", b"b", b"a")] == [0, 0, 12]


@pytest.mark.parametrize(("host_pages", "hits"), [(0, [8, 0]), (8, [8, 8])])
def test_the_least_recently_used_prefix_is_evicted_and_may_return_from_the_host(host_pages, hits):
    world = World(limits_of(), pages=5, host_pages=host_pages)
    for token in (1, 2, 1, 3):
        cached_tokens(world, [token] * 9)
    assert [cached_tokens(world, [token] * 9) for token in (1, 2)] == hits


@pytest.mark.parametrize("reserve", [False, True])
def test_only_max_utilization_preempts(reserve):
    world = World(limits_of(), pages=10, reserve=reserve)
    cached_tokens(world, [1], [2], [3], new=30)
    assert (world.stats.preemptions == 0) == reserve


def test_a_window_table_holds_only_its_window():
    limits = limits_of(tokens=256, context=8192, page_size=16, windows=(0, 512))
    assert limits.peak_pages(8192) == 512 + 49
    world = World(limits, pages=limits.peak_pages(8192))
    world.submit([1] * 8180, new=12)
    world.run(steps=40)
    assert world.pool.in_use == 512 + 33
    world.run()
    assert world.finished == [0]
    assert world.stats.preemptions == 0


def test_a_hit_needs_only_the_window_and_may_use_pages_that_it_has_left_behind():
    limits = limits_of(tokens=8, windows=(0, 8))
    prompt = list(range(41))
    tight = World(limits, pages=limits.peak_pages(42))  # The window's early pages have been used again.
    assert [cached_tokens(tight, text) for text in (prompt, prompt, prompt[:21])] == [0, 40, 0]
    roomy = World(limits, pages=64)
    assert [cached_tokens(roomy, text) for text in (prompt, prompt, prompt[:21])] == [0, 40, 20]


def test_long_and_short_sequences_share_no_page():
    world = World(limits_of(long_rope_after=16), pages=64)
    assert [cached_tokens(world, [1] * length) for length in (13, 21, 13, 21)] == [0, 0, 12, 20]
    world.submit([2] * 14, new=8)
    world.run()
    assert world.stats.preemptions == 0


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("batch", "pages"), [(16, 4000), (400, 100)], ids=["slots", "pages"])
def test_many_choices_hold_up_neither_a_stream_nor_a_newcomer(batch, pages, overlap):
    world = World(limits_of(batch, tokens=512, context=200), pages, overlap=overlap)
    crowds = [world.submit([token] * 6, new=60, n=128) for token in (1, 2, 3)]
    world.run(steps=10)
    arrived = world.stats.steps
    (stream,) = world.submit([0] * 5, new=20)
    world.run(steps=40)
    steps = world.token_steps[stream]
    assert len(steps) == 20
    assert steps[0] - arrived <= 4
    assert max(later - earlier for earlier, later in pairwise(steps)) <= 2
    shares = [sum(id in world.scheduler.running for id in crowd) for crowd in crowds]
    assert max(shares) - min(shares) <= 1


def test_a_short_prompt_passes_long_ones_which_still_go_in_order():
    world = World(limits_of(tokens=32, context=1000), pages=1000)
    long_ones = [world.submit([token] * 600, n=4)[0] for token in (1, 2, 3)]
    world.run(steps=2)
    (short,) = world.submit([0] * 40)
    world.run()
    assert world.token_steps[short] == [5]
    first, second, third = (world.token_steps[id][0] for id in long_ones)
    assert first <= 21 < second < third


def test_lower_priorities_go_first():
    world = World(limits_of(batch=1), pages=64)
    for priority in (5, 0, -3, 0):
        world.submit([1], params=RequestParams(priority=priority))
    world.run()
    assert world.finished == [2, 1, 3, 0]


@pytest.mark.parametrize("reuse", [False, True])
def test_a_prompt_is_scored_once_for_all_its_choices(reuse):
    world = World(limits_of(batch=16, tokens=16), pages=200, reuse=reuse)
    world.submit([1] * 30, n=16, params=RequestParams(prompt_logprobs=0), score_from=1)
    world.run()
    assert len(world.finished) == 16
    assert world.ranks.scored_rows == 29
