"""Loads a rank's shard of the model, and hashes the files that it came from."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from mpi4py import MPI

from tp_engine.checkpoints import fingerprints
from tp_engine.declarations.stages import WorldShape
from tp_engine.distributed.control import Control, together
from tp_engine.engine import startup
from tp_engine.engine.connections import NO_PEER_ACCESS, Tell
from tp_engine.engine.handshake import NoRoom, Preload, Ready, Start
from tp_engine.launch import placement, preload
from tp_engine.launch.host import host_memory
from tp_engine.planner.spare import with_spare
from tp_engine.startup_check.verdicts import Verdicts

MAX_HASHING_THREADS = 8  # For each rank. More would only wait for memory.


def load(control: Control, start: Start, tell: Tell) -> tuple[startup.Loaded, Ready]:
    """Choose the rank's device, load its shard, and build the Ready message. This is a collective call."""
    host = control.comm.Split_type(MPI.COMM_TYPE_SHARED)
    hosts_ranks = host.allgather(control.rank)
    host.Free()

    where = placement.place(control, start.options, start.avoid, start.may_share, start.seat)
    if min(control.agree(where.share.free)) < start.needs:
        raise NoRoom("The ranks have their devices, but not the memory that the first world had.")
    _, host_free = together(control, host_memory)
    host_shares = control.agree(host_free // (len(hosts_ranks) * start.seat.count))
    if start.without_peer_access:
        os.environ[NO_PEER_ACCESS] = "1"
    watch_files = partial(_watch_files, control, start, hosts_ranks)
    loaded = startup.load(control, start, where, tell, Verdicts(start.verdicts), watch_files)

    ready = ready_of(loaded)
    ready.verdicts = {
        key: it for known in control.agree(loaded.check.verdicts.known) for key, it in known.items()
    }
    if start.options.spare_world:
        on_cpu = where.device.type == "cpu"
        ready.plan = with_spare(loaded.plan, start.options, on_cpu, host_shares, start.seat.count)
        ready.preload = _loaded_by_any_rank(control)
    return loaded, ready


def ready_of(loaded: startup.Loaded) -> Ready:
    ready = Ready(loaded.plan, loaded.devices, loaded.digests, has_graphs=loaded.has_graphs)
    if loaded.memory:
        ready.is_kept = loaded.memory.is_kept
        ready.has_old_cache = loaded.memory.has_old_cache
    return ready


def _loaded_by_any_rank(control: Control) -> Preload:
    loaded = control.agree(preload.loaded_here())
    modules = frozenset().union(*(it.modules for it in loaded))
    return Preload(modules, kernels=frozenset().union(*(it.kernels for it in loaded)))


def _watch_files(control: Control, start: Start, hosts_ranks: list[int]) -> Callable[[], startup.Digests]:
    """Note the state of the model's files, and return a function that hashes them once they are loaded."""
    watched = together(control, lambda: fingerprints.WatchedFiles(_paths(start, control.size, hosts_ranks)))

    def hash_files() -> startup.Digests:
        # Each host hashes its own copies, and its ranks divide the work.
        share = hosts_ranks.index(control.rank)
        threads = min(max(1, len(os.sched_getaffinity(0)) // len(hosts_ranks)), MAX_HASHING_THREADS)
        blocks = together(control, lambda: watched.hash_share(share, len(hosts_ranks), threads))
        return fingerprints.combine(control.agree(blocks))

    return hash_files


def _paths(start: Start, size: int, hosts_ranks: list[int]) -> list[Path]:
    # At the tp_size that a checkpoint was converted for, a rank reads only its own shard.
    tp_size = WorldShape.of(size, start.options.pp_size).tp_size
    shards = sorted({rank % tp_size for rank in hosts_ranks})
    paths = fingerprints.files_of(start.spec, shards if tp_size == start.spec.tp_size else None)
    if start.draft and size - tp_size in hosts_ranks:  # Only the last stage's first rank runs it.
        paths += fingerprints.files_of(start.draft)
    return paths
