"""Replicas, the spare world and growing back, with scripted worlds."""

import asyncio
from functools import wraps
from random import Random

import pytest

from tests.frontend.scripted_worlds import (
    LENGTH,
    POISON,
    ScriptedWorld,
    finish,
    is_whole,
    job_of,
    supervising,
    until,
)
from tp_engine.engine.handshake import Fatal, NoRoom, Preload
from tp_engine.errors import EngineError
from tp_engine.frontend.supervisor import suspects
from tp_engine.frontend.supervisor.suspects import STABLE_TOKENS, Origin

NO_START = Fatal.of(EngineError("a GPU has gone"))


def on_a_loop(test):
    @wraps(test)
    def run(**arguments):
        asyncio.run(test(**arguments))

    return run


def has_tokens(jobs):
    return lambda: all(job.choices[0].output.token_ids for job in jobs)


def replica_of(job, worlds):
    (index,) = {world.start.seat.index for world in worlds if job.choices[0].id in world.gained}
    return index


@on_a_loop
async def test_conversations_stay_with_their_prefixes_and_a_common_prefix_does_not_gather_the_load():
    random = Random(0)
    system = list(range(40))
    homes = []

    async def converse(front, user):
        prompt = [*system, *[user] * 8]
        visited = []
        for _ in range(6):
            job = job_of(prompt, length=random.randrange(4, 30))
            front.submit([job])
            await until(lambda job=job: job.choices[0].output.finished())
            visited.append(replica_of(job, ScriptedWorld.worlds))
            prompt = [*prompt, *job.choices[0].output.token_ids, 1, 2, 3]
            for _ in range(random.randrange(40)):
                await asyncio.sleep(0)
        assert len(set(visited)) == 1
        homes.append(visited[0])

    async with supervising(ScriptedWorld, dp_size=3) as front:
        await asyncio.gather(*(converse(front, user) for user in range(24)))
    assert all(6 <= homes.count(index) <= 10 for index in range(3))


@on_a_loop
async def test_a_prefix_attracts_no_request_of_another_adapter_or_key():
    async with supervising(ScriptedWorld, dp_size=2) as front:
        jobs = [job_of([7] * 40, salt=salt) for salt in (b"a", b"a", b"b")]
        await finish(front, jobs)
    assert [replica_of(job, ScriptedWorld.worlds) for job in jobs] == [0, 0, 1]


@on_a_loop
async def test_a_lost_replicas_streams_finish_in_the_others_before_it_is_back():
    class Slow(ScriptedWorld):
        async def connected(self):
            if Slow.launches > 3:
                await may_start.wait()

    may_start = asyncio.Event()
    jobs = [job_of([token], n=2) for token in range(9)]
    async with supervising(Slow, dp_size=3) as front:
        front.submit(jobs)
        await until(has_tokens(jobs))
        Slow.worlds[1].hang_up()
        await finish(front)
        assert all(map(is_whole, jobs)) and front.state == "degraded"
        (record,) = front.stats_logger.failures
        assert record.replica == 1 and record.seconds_to_recover is not None
        may_start.set()
        await until(lambda: front.state == "ready")
    assert (front.stats_logger.stats.output_tokens, front.stats_logger.stats.ranks_lost) == (18 * LENGTH, 1)


class Poisoned(ScriptedWorld):
    """It dies in the step in which a request that begins with POISON has this many tokens."""

    tokens = 0

    def dies_now(self):
        running = list(self.requests.values())[: self.batch]
        poisons = [request for request in running if request.tokens[0] == POISON]
        outputs = [len(it.tokens) - it.prompt_len + self.gained[it.id] for it in poisons]
        return not self.has_announced and any(count >= self.tokens for count in outputs)


def replicas_hit(front):
    return len({record.replica for record in front.stats_logger.failures})


def has_failed(job):
    return all("ends every world" in output.error for output in job.result().outputs)


@pytest.mark.parametrize(
    ("tokens", "origin", "most_replicas_hit"),
    [
        (0, Origin.UNKNOWN, 1),
        (5, Origin.UNKNOWN, 2),  # A kill after some tokens looks like one from outside, so the streams move.
        *[(tokens, Origin.INSIDE, 1) for tokens in (0, 1, 30, STABLE_TOKENS + 9)],
    ],
)
@on_a_loop
async def test_a_request_that_ends_worlds_is_kept_from_the_other_replicas(
    tokens, origin, most_replicas_hit, monkeypatch
):
    monkeypatch.setattr(Poisoned, "tokens", tokens)
    monkeypatch.setattr(Poisoned, "origin", origin)
    poisoned = job_of([POISON], n=3, length=900)
    jobs = [job_of([token]) for token in range(12)]
    async with supervising(Poisoned, dp_size=4) as front:
        front.submit(jobs)
        await until(has_tokens(jobs))
        await finish(front, [poisoned])
    assert all(map(is_whole, jobs))
    assert has_failed(poisoned) and replicas_hit(front) == most_replicas_hit


@pytest.mark.parametrize("prompts", [[POISON, POISON], [1, 2, POISON, 3, 4, 5, POISON, POISON]])
@on_a_loop
async def test_one_request_with_several_poisons_takes_down_one_replica(prompts, monkeypatch):
    monkeypatch.setattr(Poisoned, "batch", 3)  # So that some are still queued at the loss.
    jobs = [job_of([token, place], length=20) for place, token in enumerate(prompts)]
    async with supervising(Poisoned, dp_size=2) as front:
        front.submit(jobs, on_one_replica=True)
        await finish(front)
    assert all(has_failed(job) for job in jobs if job.prompt_token_ids[0] == POISON)
    assert replicas_hit(front) == 1


@on_a_loop
async def test_a_known_poison_fails_at_once_until_it_is_forgotten(monkeypatch):
    async with supervising(Poisoned) as front:
        await finish(front, [job_of([POISON])])
        losses = len(front.stats_logger.failures)
        for _ in range(20):
            again = job_of([POISON], n=2)
            again.choices[0].request.seed = 7
            front.submit([again])
            assert has_failed(again)
        innocent = job_of([1])
        await finish(front, [innocent])
        assert is_whole(innocent) and len(front.stats_logger.failures) == losses

        await finish(front, [job_of([POISON], salt=b"another user")])
        assert len(front.stats_logger.failures) == 2 * losses
        monkeypatch.setattr(suspects, "MAX_CULPRITS", 1)
        await finish(front, [job_of([POISON])])
        assert len(front.stats_logger.failures) == 3 * losses


@on_a_loop
async def test_a_suspended_replica_gives_up_even_the_requests_that_had_no_token():
    class Suspended(ScriptedWorld):
        origin = Origin.OUTSIDE

        async def connected(self):
            if Suspended.launches > 2:
                await asyncio.Event().wait()

    jobs = [job_of([token]) for token in range(4)]
    async with supervising(Suspended, dp_size=2) as front:
        front.submit(jobs)
        Suspended.worlds[0].hang_up()
        await finish(front)
        assert all(map(is_whole, jobs)) and front.state == "degraded"


@on_a_loop
async def test_an_idle_replica_takes_over_part_of_anothers_queue():
    class Narrow(ScriptedWorld):
        batch = 4

    # They are dealt in turn, so one replica gets all the long ones.
    jobs = [job_of([token], n=2, length=50 if token % 2 else 1) for token in range(60)]
    async with supervising(Narrow, dp_size=2) as front:
        await finish(front, jobs)
    assert all(map(is_whole, jobs))
    tokens = [stats.output_tokens for stats in front.stats_logger.stats_by_replica]
    assert min(tokens) > 0.8 * max(tokens)


@on_a_loop
async def test_a_replica_that_cannot_start_gives_up_its_requests_and_returns_when_it_can():
    class Broken(ScriptedWorld):
        is_broken = False

        def ready(self):
            return NO_START if Broken.is_broken else super().ready()

    jobs = [job_of([token]) for token in range(4)]
    async with supervising(Broken, dp_size=2) as front:
        Broken.is_broken = True
        front.submit(jobs)
        Broken.worlds[0].hang_up()  # Before its requests have a token, so they are suspects.
        await finish(front)
        await until(lambda: front.replicas[0].state == "failed")
        assert all(map(is_whole, jobs)) and front.state == "degraded"
        Broken.is_broken = False
        await until(lambda: front.state == "ready")
        assert len(front.replicas) == 2


@on_a_loop
async def test_under_random_losses_and_cancellations_every_request_ends_once_with_its_own_tokens():
    class Narrow(ScriptedWorld):
        batch = 6

    for seed in range(15):
        random = Random(seed)
        options = {"on_rank_loss": random.choice(["restart", "shrink"]), "spare_world": random.random() < 0.5}
        jobs = []
        finishes = []
        async with supervising(Narrow, size=2, dp_size=random.randint(1, 3), **options) as front:
            for _ in range(12):
                for _ in range(random.randrange(12)):
                    jobs.append(
                        job_of([random.randrange(3)] * 9, random.randint(1, 3), random.randint(1, 40))
                    )
                    for choice in jobs[-1].choices:
                        choice.on_finish = finishes.append
                    front.submit(jobs[-1:])
                for _ in range(random.randrange(60)):
                    await asyncio.sleep(0)
                if jobs and random.random() < 0.3:
                    front.cancel(random.choice(jobs).open_choices)
                if alive := [world for world in Narrow.worlds if not world.has_ended]:
                    random.choice(alive).hang_up()
            await finish(front)
            await until(lambda: front.state == "ready")
        choices = [choice for job in jobs for choice in job.choices]
        assert sorted(choice.id for choice in finishes) == [choice.id for choice in choices], seed
        for job in jobs:
            assert is_whole(job) or "cancelled" in {it.finish_reason for it in job.result().outputs}, seed


@on_a_loop
async def test_the_spare_takes_over_and_a_loss_before_the_next_is_ready_does_not_wait_for_it():
    class Importing(ScriptedWorld):
        def send(self, message):
            if not (isinstance(message, Preload) and Importing.launches > 2):
                super().send(message)

    job = job_of([1])
    async with supervising(Importing, spare_world=True) as front:
        await until(lambda: front.ready_spares)
        front.submit([job])
        first, spare = Importing.worlds
        await until(lambda: first.gained.get(job.choices[0].id))
        first.hang_up()
        await until(lambda: any(spare.gained.values()) and Importing.launches == 3)
        spare.hang_up()
        await finish(front)
    assert is_whole(job)
    assert [world.is_spare for world in Importing.worlds] == [False, True, True, False]


@on_a_loop
async def test_a_spare_that_dies_is_replaced_and_is_no_loss(caplog):
    async with supervising(ScriptedWorld, spare_world=True) as front:
        await until(lambda: front.ready_spares)
        ScriptedWorld.worlds[1].hang_up()
        await until(lambda: len(ScriptedWorld.worlds) == 3 and front.ready_spares)
        assert front.state == "ready" and not front.stats_logger.failures
    assert "the spare world has ended: rank 0 died" in caplog.text


@on_a_loop
async def test_a_spare_that_is_not_answering_is_not_used():
    class Silent(ScriptedWorld):
        def seems_sound(self):
            return not self.is_spare

    job = job_of([1])
    async with supervising(Silent, spare_world=True) as front:
        await until(lambda: front.ready_spares)
        Silent.worlds[0].hang_up()
        await finish(front, [job])
    assert is_whole(job) and Silent.worlds[1].start is None


@pytest.mark.parametrize("has_room", [True, False])
@on_a_loop
async def test_a_shrunken_world_grows_back_and_finishes_its_own_streams(has_room):
    class Growing(ScriptedWorld):
        tries = 0

        def ready(self):
            if self.start.needs:
                Growing.tries += 1
                if Growing.tries < 3:
                    return NO_START
                if not has_room:
                    return Fatal.of(NoRoom("no room"))
            return super().ready()

    job = job_of([1])
    async with supervising(Growing, size=2, on_rank_loss="shrink") as front:
        front.submit([job])
        Growing.worlds[0].hang_up()
        await until(lambda: front.replicas[0].is_leaving)
        assert not job.choices[0].output.finished()
        await finish(front)
        await until(lambda: front.state == "ready" and len(front.replicas) == 1)
        later = job_of([2])
        await finish(front, [later])
        stats = front.stats_logger.stats
    shrunken = Growing.worlds[1]
    assert is_whole(job) and is_whole(later)
    assert (shrunken.size, shrunken.gained) == (1, {job.choices[0].id: LENGTH})
    assert not Growing.worlds[-1].start.avoid
    assert (stats.tp_size, stats.pages, stats.ranks_lost, stats.output_tokens) == (2, 1000, 1, 2 * LENGTH)


@on_a_loop
async def test_a_request_that_is_too_long_for_a_shrunken_replica_goes_to_a_whole_one():
    class Shrinking(ScriptedWorld):
        def ready(self):
            self.context = 100 * self.size**2
            return NO_START if self.start.needs else super().ready()

    async with supervising(Shrinking, size=2, dp_size=2, on_rank_loss="shrink") as front:
        Shrinking.worlds[0].hang_up()
        await until(lambda: front.replicas[0].state == "degraded")
        jobs = [job_of([token]) for token in range(4)]
        await finish(front, jobs)
    assert all(map(is_whole, jobs))


@on_a_loop
async def test_a_replica_keeps_its_own_gpus_and_a_numbered_fault_is_for_one_replica():
    class OnGpu(ScriptedWorld):
        def ready(self):
            self.device = f"GPU-{self.start.seat.index}"
            return super().ready()

    faults = ["kind=kill,step=5", "kind=error,rate=0.5", "kind=nan,step=9,replica=1"]
    async with supervising(OnGpu, dp_size=2, inject_fault=faults):
        OnGpu.worlds[1].hang_up()
        await until(lambda: OnGpu.launches == 3 and OnGpu.worlds[2].start)
    first, second, replacement = (world.start for world in OnGpu.worlds)
    assert (list(first.options.inject_fault), list(second.options.inject_fault)) == (faults[:2], faults[1:])
    assert replacement.seat.gpus == {"GPU-1"}
