"""The keeper process, with the front's and a rank's sides of it in this process."""

import os
import signal

import pytest
import torch
from mpi4py import MPI

from tests.worlds.processes import wait_until
from tp_engine.distributed.control import Control
from tp_engine.engine import kept_memory
from tp_engine.engine.kept_memory import KeptMemory
from tp_engine.frontend.supervisor.keeper import Keeper
from tp_engine.keeper.client import KeeperClient
from tp_engine.keeper.regions import new_memfd


@pytest.fixture
def keeper():
    keeper = Keeper()
    keeper.open()
    folder = keeper.lease(0).folder
    assert folder.stat().st_mode & 0o777 == 0o700
    yield keeper
    keeper.close()
    assert not folder.exists()


def inodes(descriptors):
    return [os.fstat(it).st_ino for it in descriptors]


def test_it_holds_memory_only_while_some_replica_has_a_lease_on_it(keeper):
    first = keeper.lease_of(0)
    second = keeper.lease(1)
    assert first.weights == second.weights and first.cache != second.cache
    client = KeeperClient(first.folder)
    memory = [new_memfd("test", 1)]
    for generation in (first.weights, first.cache):
        client.store(generation, "a", memory)
        assert inodes(client.fetch(generation, "a")) == inodes(memory)
        assert client.fetch(generation, "b") == []

    assert keeper.with_new_cache(0).weights == first.weights
    client.store(first.cache, "a", memory)  # As a rank of a lost world might, late.
    assert client.fetch(first.cache, "a") == []
    keeper.release(0)
    assert keeper.lease(0).weights != first.weights
    assert client.fetch(first.weights, "a")
    keeper.release(1)
    assert client.fetch(first.weights, "a") == []


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_keeper_is_replaced_and_given_the_memory_again(keeper, number):
    lease = keeper.lease_of(0)
    client = KeeperClient(lease.folder)
    memory = [new_memfd("test", 1)]
    client.store(lease.cache, "a", memory)
    lost = keeper._process
    lost.send_signal(number)
    wait_until(lambda: keeper._replace_if_lost() or keeper._process is not lost)
    assert inodes(wait_until(lambda: client.fetch(lease.cache, "a"))) == inodes(memory)


class Peer(Control):
    """Rank 0 of two, whose peer votes as it does, or has a parcel from another world."""

    def __init__(self, has_other_set=False):
        super().__init__(MPI.COMM_SELF)
        self.has_other_set = has_other_set

    def agree(self, value):
        return [value, b"other" if self.has_other_set and isinstance(value, bytes) else value]


def attached(lease, control, told=None):
    memory = KeptMemory(control, lease, torch.device("cpu"), ([] if told is None else told).append)
    pool = memory.pools.empty((4,), torch.int32)
    memory.attach_cache()
    return memory, pool


@pytest.mark.parametrize(
    ("old_rank_lives", "has_other_set", "is_inherited"),
    [(False, False, True), (True, False, False), (False, True, False)],
)
def test_a_cache_is_inherited_only_whole_and_from_the_dead(
    keeper, monkeypatch, old_rank_lives, has_other_set, is_inherited
):
    lease = keeper.lease_of(0)
    monkeypatch.setattr(kept_memory, "FENCE_TRIES", 2)
    with monkeypatch.context() as old_world:
        if not old_rank_lives:
            old_world.setattr(kept_memory, "_fence", lambda _: True)  # A dead rank holds no lock.
        _, old_pool = attached(lease, Peer())
    old_pool.fill_(7)
    memory, pool = attached(lease, Peer(has_other_set))
    assert memory.is_kept and memory.has_old_cache == is_inherited
    assert pool.tolist() == [7 if is_inherited else 0] * 4


def test_a_rank_that_cannot_reach_the_keeper_goes_on_and_says_so(keeper):
    lease = keeper.lease_of(0)
    keeper.close()
    told = []
    memory, pool = attached(lease, Peer(), told)
    (warning,) = told
    assert warning.is_warning and "will not outlive a rank" in warning.text
    assert not memory.is_kept and pool.tolist() == [0] * 4
