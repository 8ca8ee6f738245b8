"""A pipeline has a step in flight for each stage, and they are of like size."""

import pytest

from tests.engine.simulation import World, limits_of
from tp_engine.messages import Failure, FailureKind


def watch(world):
    """The token counts of the steps in flight, each time that the leader waits for one."""
    waits = []
    launched = []
    launch = world.ranks.launch
    collect = world.ranks.collect

    def recording_launch(plan, sampling):
        assert not plan.carries_tokens
        launched.append(plan.num_tokens)
        return launch(plan, sampling)

    def recording_collect():
        waits.append(list(launched))
        del launched[0]
        return collect()

    world.ranks.launch = recording_launch
    world.ranks.collect = recording_collect
    return waits


@pytest.mark.parametrize("stages", [2, 3])
def test_decoding_sequences_are_shared_evenly_among_the_stages(stages):
    world = World(limits_of(batch=12), pages=400, stages=stages, reuse=False)
    waits = watch(world)
    for _ in range(12):
        world.submit([1, 2, 3], new=20)
    world.run()
    assert len(world.finished) == 12
    assert waits[10:30] == [[12 // stages] * stages] * 20


def test_one_prompt_keeps_every_stage_busy():
    world = World(limits_of(), pages=100, stages=3)
    waits = watch(world)
    world.submit([1] * 60)
    world.run()
    assert waits[0] == [8, 8, 8]
    assert all(len(in_flight) == 3 for in_flight in waits[:-2])


def test_a_request_that_fails_its_steps_is_found_while_the_other_steps_in_flight_succeed():
    world = World(limits_of(), pages=400, stages=2, reuse=False)
    for _ in range(6):
        (poisoned,) = world.submit([1, 2, 3], new=40)
    world.run(6)
    launch = world.ranks.launch

    def poisoned_launch(plan, sampling):
        launch(plan, sampling)
        if poisoned in world.leader.in_flight[-1].ids:
            world.ranks.outcomes[-1] = [Failure(FailureKind.ERROR, 1, "poisoned")]

    world.ranks.launch = poisoned_launch
    world.run()
    assert list(world.errors) == [poisoned]
    assert world.finished[0] == poisoned and len(world.finished) == 6
