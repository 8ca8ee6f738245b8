"""The supervisor with scripted worlds, for losses that would take minutes with real ones."""

import asyncio
import errno

import pytest

from tests.frontend.scripted_worlds import POISON, ScriptedWorld, finish, is_whole, job_of, supervising
from tp_engine.engine.handshake import Fatal
from tp_engine.frontend.supervisor import restart_policy, world_starter


def serve(world_type, prompts):
    """Runs jobs, each given as (its prompt's token, n). Returns them, and the supervisor."""
    jobs = [job_of([token], n) for token, n in prompts]

    async def run():
        async with supervising(world_type) as front:
            await finish(front, jobs)
        return jobs, front

    return asyncio.run(run())


def errors_of(job):
    return [output.error for output in job.result().outputs]


@pytest.mark.parametrize(("tokens", "most_launches"), [(0, 14), (1, 20), (5, 20)])
def test_a_request_that_ends_each_world_fails_with_all_its_choices_and_no_other(tokens, most_launches):
    class Poisoned(ScriptedWorld):
        def dies_now(self):
            return any(r.tokens[0] == POISON and self.gained[id] >= tokens for id, r in self.requests.items())

    (before, poisoned, after), front = serve(Poisoned, [(1, 3), (POISON, 128), (2, 3)])
    assert is_whole(before) and is_whole(after)
    assert all("ends every world" in error for error in errors_of(poisoned))
    assert Poisoned.launches <= most_launches
    assert front.state == "closed"


def test_worlds_that_die_before_their_first_step_meet_the_bound():
    class Stillborn(ScriptedWorld):
        def dies_now(self):
            return True

    (job,), front = serve(Stillborn, [(1, 4)])
    assert set(errors_of(job)) == {"rank 0 died, and worlds keep dying."}
    assert Stillborn.launches == restart_policy.MAX_FRUITLESS_WORLDS
    assert front.state == "failed"


def test_a_launch_that_the_system_refuses_is_tried_again():
    class Refused(ScriptedWorld):
        async def launch(self):
            await super().launch()
            if 1 < Refused.launches < 10:
                assert Refused.front.state == "recovering"
                raise OSError(errno.EMFILE, "Too many open files")

        def dies_now(self):
            return Refused.launches == 1 and 7 in self.gained.values()

    (job,), front = serve(Refused, [(1, 2)])
    assert is_whole(job)
    assert (Refused.launches, front.stats_logger.stats.ranks_lost) == (10, 1)


def test_a_new_world_that_never_becomes_ready_is_replaced_too(monkeypatch):
    monkeypatch.setattr(world_starter, "start_limit", lambda *_: 0.01)  # The other worlds never wait.

    class Stuck(ScriptedWorld):
        async def connected(self):
            if Stuck.launches == 2:
                await asyncio.Event().wait()

        def dies_now(self):
            return Stuck.launches == 1

    (job,), _ = serve(Stuck, [(1, 2)])
    assert is_whole(job)
    assert Stuck.launches == 3


def test_a_world_on_gpus_is_never_replaced_by_one_on_the_cpu():
    asked_for = {}

    class OnGpu(ScriptedWorld):
        device = "GPU-0"

        def dies_now(self):
            asked_for[OnGpu.launches] = self.start.options.device
            return OnGpu.launches == 1

    serve(OnGpu, [(1, 1)])
    assert asked_for == {1: "auto", 2: "cuda"}


@pytest.mark.parametrize(("broken_worlds", "error"), [(1, None), (2, "100 steps in a row failed")])
def test_a_world_in_which_every_step_fails_gets_one_successor(broken_worlds, error):
    class Stalled(ScriptedWorld):
        def step(self):
            if Stalled.launches <= broken_worlds:
                return Fatal("100 steps in a row failed", is_bad_input=False)
            return super().step()

    (job,), _ = serve(Stalled, [(1, 2)])
    assert errors_of(job) == [error, error]
    assert Stalled.launches == 2
