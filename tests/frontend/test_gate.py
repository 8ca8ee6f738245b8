"""Pauses and reloads among replicas that steal work and lose ranks, with scripted worlds."""

import asyncio
from random import Random

import pytest

from tests.frontend.scripted_worlds import ScriptedWorld, finish, is_whole, job_of, supervising
from tests.frontend.test_replicas import NO_START, on_a_loop
from tp_engine.errors import EngineError
from tp_engine.frontend.replicas.gate import PauseMode
from tp_engine.frontend.supervisor.supervisor import State


@pytest.mark.parametrize("seed", range(4))
@on_a_loop
async def test_no_token_is_lost_or_repeated_however_pauses_and_losses_fall(seed):
    random = Random(seed)

    class Flaky(ScriptedWorld):
        batch = 3

        def dies_now(self):
            return random.random() < 0.005

    jobs = []
    async with supervising(Flaky, dp_size=3) as front:
        for _ in range(20):
            new = [job_of([1] * random.randint(1, 9), n=random.randint(1, 3), length=60) for _ in range(3)]
            jobs += new
            front.submit(new)
            for _ in range(random.randrange(60)):
                await asyncio.sleep(0)
            await front.gate.close(random.choice([PauseMode.KEEP, PauseMode.KEEP, PauseMode.WAIT]))
            assert not any(replica.requests.users_choices for replica in front.replicas)
            if random.random() < 0.3:
                await front.stop_worlds()
                await front.start_worlds(None, is_new=True, tries=1)
            front.gate.open()
        await finish(front)
    assert all(map(is_whole, jobs))


@on_a_loop
async def test_no_replica_serves_new_weights_that_one_cannot_load():
    class Picky(ScriptedWorld):
        def ready(self):
            return NO_START if (self.start.spec, self.start.seat.index) == ("new", 1) else super().ready()

    async with supervising(Picky, dp_size=2) as front:
        await front.gate.close(PauseMode.WAIT)
        jobs = [job_of([number]) for number in range(4)]
        front.submit(jobs)
        await front.stop_worlds()
        with pytest.raises(EngineError, match="a GPU has gone"):
            await front.start_worlds("new", is_new=True, tries=2)
        assert front.state is State.SLEEPING
        assert all(world.has_ended for world in Picky.worlds)
        await front.start_worlds("old", is_new=False, tries=1)
        front.gate.open()
        await finish(front)
        assert {world.start.spec for world in Picky.worlds if world.gained} == {"old"}
    assert all(map(is_whole, jobs))
