"""What is reused of a model with recurrent states, and what its slots cost. Pages hold 4 tokens."""

import pytest

from tests.engine.simulation import World, limits_of
from tp_engine.kv_cache.state_slots import MIN_SLOTS

SYSTEM = list(range(10, 110))


def world_of(slots=32, batch=8, pages=1000, **options):
    return World(limits_of(batch, context=400, state_slots=slots), pages, **options)


def chat(world, prompt, new=1):
    """The tokens that were reused, and the prompt with its reply."""
    before = world.stats.cached_tokens
    (id,) = world.submit(prompt, new)
    seq = world.scheduler.waiting[id]
    world.run()
    return world.stats.cached_tokens - before, seq.tokens.tolist()


@pytest.mark.parametrize("overlap", [False, True])
def test_a_chats_next_turn_reuses_the_last_to_its_final_page(overlap):
    world = world_of(MIN_SLOTS, overlap=overlap)
    _, text = chat(world, SYSTEM, new=51)
    cached, text = chat(world, [*text, 7, 7, 7], new=20)
    assert cached == 148
    assert chat(world, [*text, 7])[0] == 172


def test_a_template_that_drops_the_thinking_still_reuses_the_prompt():
    world = world_of()
    chat(world, [*SYSTEM, 8, 8], new=200)
    assert chat(world, [*SYSTEM[:-2], 9, 9, 9, 9, 9, 9])[0] == 92


@pytest.mark.parametrize("question", [1, 10, 30])
def test_a_system_prompt_is_mostly_reused_by_the_second_request_and_wholly_by_the_third(question):
    world = world_of()
    first, second, third = (chat(world, SYSTEM + [token] * question, new=9)[0] for token in (1, 2, 3))
    assert (first, third) == (0, len(SYSTEM))
    assert len(SYSTEM) - second <= 8 + 2 * question


@pytest.mark.parametrize("tokens", [16, 64, 400])
def test_requests_that_arrive_together_compute_their_prefix_once(tokens):
    world = World(limits_of(tokens=tokens, context=400, state_slots=32), pages=1000)
    for token in range(4):
        world.submit(SYSTEM + [token] * 50)
    world.run()
    assert world.stats.cached_tokens == 3 * len(SYSTEM)


def test_choices_start_together_from_one_snapshot():
    world = world_of(slots=18)
    ids = world.submit([*SYSTEM, 1], new=3, n=8)
    world.run()
    assert world.stats.cached_tokens == 7 * len(SYSTEM)
    assert max(world.token_steps[id][0] for id in ids) == 3


@pytest.mark.parametrize("overlap", [False, True])
def test_a_full_batch_of_other_requests_does_not_evict_a_system_prompt(overlap):
    world = world_of(slots=12, overlap=overlap)
    for token in (1, 2):
        chat(world, SYSTEM + [token] * 20)
    for token in range(20):
        world.submit([token] * 50, new=30)
    world.run()
    assert chat(world, SYSTEM + [5] * 20)[0] == len(SYSTEM)


def test_a_cache_that_is_full_of_old_prompts_still_serves_a_new_chat_and_a_new_system_prompt():
    world = world_of(slots=24)
    for token in range(30):
        chat(world, [token] * 60, new=9)
    _, text = chat(world, SYSTEM + [1] * 10, new=31)
    assert chat(world, SYSTEM + [2] * 10)[0] == len(SYSTEM)
    assert chat(world, [*text, 7])[0] == 140


def test_long_outputs_and_guesses_leave_room_for_a_waiting_chat():
    world = world_of(slots=16)
    _, text = chat(world, SYSTEM, new=9)
    for token in (3, 4):
        chat(world, [token] * 200, new=150)
    assert chat(world, [*text, 7])[0] == 108


@pytest.mark.parametrize(("host_state_slots", "cached"), [(0, 0), (16, 100)])
def test_an_evicted_snapshot_may_return_from_the_host(host_state_slots, cached):
    world = world_of(MIN_SLOTS, host_state_slots=host_state_slots)
    chat(world, [*SYSTEM, 1])
    for token in range(4):
        chat(world, [token] * 30)
    assert chat(world, [*SYSTEM, 2])[0] == cached


def test_a_preempted_sequence_resumes_from_its_last_page_edge():
    world = world_of()
    (id,) = world.submit(SYSTEM, new=40)
    world.run(steps=24)
    seq = world.scheduler.running[id]
    assert seq.computed == 122
    world.scheduler.queues.preempt(seq)
    assert world.scheduler.caches.find_hit(seq).pages * 4 == 120


@pytest.mark.parametrize("overlap", [False, True])
def test_a_failed_step_costs_only_the_steps_in_flight(overlap):
    world = world_of(overlap=overlap)
    world.ranks.failure_rate = 0.1
    world.submit([1], new=300, n=8)
    world.run()
    assert len(world.finished) == 8
    assert world.stats.failed_steps > 20
    assert world.stats.steps <= 300 + 5 * world.stats.failed_steps  # Some are split to find a culprit.


def test_few_slots_limit_the_batch_and_preempt_no_one():
    world = world_of(slots=8)
    for token in range(6):
        world.submit([token] * 5, new=20)
    world.run(steps=5)
    assert len(world.scheduler.running) == 3
    world.run()
    assert (len(world.finished), world.stats.preemptions) == (6, 0)
