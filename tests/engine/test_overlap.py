"""With overlap, the ranks always have the next step queued while the leader waits for one."""

import pytest

from tests.engine.simulation import World, limits_of
from tp_engine.messages import RequestParams

NEW_TOKENS = 20


def steps_queued_at_each_wait(overlap, **fields):
    world = World(limits_of(tokens=16), pages=200, overlap=overlap)
    queued = []
    collect = world.ranks.collect

    def counting_collect():
        queued.append(len(world.ranks.outcomes))
        return collect()

    world.ranks.collect = counting_collect
    world.submit([1, 2, 3], new=NEW_TOKENS, **fields)
    world.run(5)
    world.submit([2] * 30, new=NEW_TOKENS)  # It arrives in the middle, and takes several chunks.
    world.run()
    assert len(world.finished) == 2
    return queued, world.stats


@pytest.mark.parametrize(("overlap", "depth"), [(True, 2), (False, 1)])
@pytest.mark.parametrize(
    "fields",
    [{}, {"params": RequestParams(frequency_penalty=1)}, {"bad_words": [[9, 9]]}],
    ids=["plain", "penalty", "bad words"],
)
def test_every_step_but_the_last_has_its_successor_queued(overlap, depth, fields):
    queued, stats = steps_queued_at_each_wait(overlap, **fields)
    assert len(queued) > NEW_TOKENS
    assert queued == [depth] * (len(queued) - 1) + [1]
    assert stats.overlapped_steps == queued.count(2)
