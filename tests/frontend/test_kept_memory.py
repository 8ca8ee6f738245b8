"""What the front lets each new world take over, with scripted worlds and a real keeper."""

import asyncio
from unittest.mock import Mock

from msgspec.structs import replace

from tests.frontend.scripted_worlds import ScriptedWorld, finish, is_whole, job_of, supervising, until
from tests.frontend.test_replicas import on_a_loop
from tp_engine.engine.handshake import Fatal, Start, TakeOver
from tp_engine.frontend.supervisor import spare

ON_THIS_HOST = {"launcher": Mock(spans_hosts=False), "spare_world": True}


class Keeping(ScriptedWorld):
    """Keeps its memory if it is told to."""

    def ready(self):
        return replace(super().ready(), is_kept=self.start.keep is not None)

    def send(self, message):
        if isinstance(message, TakeOver):
            keep = replace(self.start.keep, cache=message.cache)
            message = replace(self.start, keep=keep, stats=message.stats, stands_by=False)
        super().send(message)


def serving(world_type):
    return [world for world in world_type.worlds if world.is_ready and not world.has_ended]


async def lose(front, world_type=Keeping):
    """End the serving world once the spare is ready. Return what the next takes over, and that world."""
    await until(lambda: front.ready_spares)
    (lost,) = serving(world_type)
    lost.hang_up()
    await until(lambda: serving(world_type) not in ([], [lost]))
    (world,) = serving(world_type)
    old, new = lost.start.keep, world.start.keep
    kept = [name for name in ("weights", "cache") if new and getattr(old, name) == getattr(new, name)]
    assert (world.start.settled is not None) == bool(kept)
    return kept, world


@on_a_loop
async def test_memory_is_not_trusted_twice_without_progress():
    async with supervising(Keeping, **ON_THIS_HOST) as front:
        for _ in range(3):
            kept, world = await lose(front)
            assert kept == ["weights", "cache"] and world.stands_by
            await finish(front, [job_of([1], length=2)])
        assert (await lose(front))[0] == ["weights", "cache"]
        assert (await lose(front))[0] == ["weights"]
        await until(lambda: front.ready_spares)
        with_old_weights = Keeping.worlds[-1]
        kept, world = await lose(front)
        assert kept == [] and with_old_weights.has_ended and not world.is_spare
        await until(lambda: front.ready_spares)
        assert Keeping.worlds[-1].start.keep.weights == world.start.keep.weights


@on_a_loop
async def test_a_smaller_world_gets_the_room_and_the_whole_one_keeps_its_memory_again():
    async with supervising(Keeping, size=2, on_rank_loss="shrink", **ON_THIS_HOST) as front:
        await until(lambda: front.ready_spares)
        first, standing_by = Keeping.worlds
        first.hang_up()
        await until(lambda: len(Keeping.worlds) > 2 and front.state == "ready" and front.ready_spares)
        (small,) = [world for world in Keeping.worlds if world.size == 1]
        assert small.start.keep is None and standing_by.has_ended
        whole = serving(Keeping)[-1]
        assert whole.size == 2 and whole.start.keep.weights != first.start.keep.weights
        await until(lambda: Keeping.worlds[-1].stands_by)


@on_a_loop
async def test_requests_wait_for_their_own_replicas_spare():
    jobs = [job_of([token]) for token in range(4)]
    async with supervising(Keeping, dp_size=2, **ON_THIS_HOST) as front:
        await until(lambda: front.ready_spares == 2)
        front.submit(jobs)
        lost, other = serving(Keeping)
        await until(lambda: any(lost.gained.values()))
        lost.hang_up()
        await finish(front)
    assert all(map(is_whole, jobs)) and other.gained.keys().isdisjoint(lost.gained)
    assert lost.start.keep.weights == other.start.keep.weights


@on_a_loop
async def test_a_spare_that_cannot_load_ahead_still_saves_the_imports(caplog):
    class Exclusive(Keeping):
        def send(self, message):
            if isinstance(message, Start) and message.stands_by:
                self.replies.append(Fatal("the GPU is busy", is_bad_input=False))
            else:
                super().send(message)

    async with supervising(Exclusive, **ON_THIS_HOST) as front:
        kept, world = await lose(front, Exclusive)
    assert kept == ["weights", "cache"] and world.is_spare and not world.stands_by
    assert caplog.text.count("the GPU is busy") >= spare.MAX_FAILED_LOADS


@on_a_loop
async def test_a_loss_while_the_spare_loads_waits_for_it():
    class Slow(Keeping):
        async def receive(self):
            if self.start and self.start.stands_by:
                self.worlds[0].hang_up()
                await until(lambda: self.worlds[0].has_ended)
                await asyncio.sleep(0.01)
            return await super().receive()

    async with supervising(Slow, **ON_THIS_HOST) as front:
        await until(lambda: len(Slow.worlds) > 1 and Slow.worlds[1].is_ready)
        await finish(front, [job_of([1], length=2)])
    assert Slow.worlds[1].gained


@on_a_loop
async def test_where_nothing_can_be_kept_each_world_loads_anew_and_the_log_says_so(caplog):
    async with supervising(Keeping, spare_world=True, launcher=Mock(spans_hosts=True)) as front:
        kept, world = await lose(front)
    assert kept == [] and world.is_spare
    assert "will not outlive a rank" in caplog.text
