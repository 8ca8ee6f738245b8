"""A rank's entry point: `python -m tp_engine.launch.rank FOLDER SIZE [--gently]`, as the front launches it.

Importing mpi4py joins the world, and torch takes seconds to import. So both wait until they are needed.
"""

import contextlib
import ctypes
import faulthandler
import gc
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import psutil

from tp_engine.engine.channel import Channel
from tp_engine.engine.handshake import Fatal, Ready, Start, Status, TakeOver
from tp_engine.errors import InputError, TpEngineError
from tp_engine.launch import preload, rendezvous
from tp_engine.launch.launcher import GENTLY
from tp_engine.launch.mpirun import RANK_VARIABLE
from tp_engine.launch.watchdog import Position, Watchdog

if TYPE_CHECKING:
    from tp_engine.distributed.control import Control

SPARE_POLL_SECONDS = 0.01
PR_SET_PDEATHSIG = 1


def join_world(expected_size: int) -> "Control":
    """Initialize MPI, check the world's size, and return the control channel between the ranks."""
    from mpi4py import MPI

    from tp_engine.distributed.control import Control

    if MPI.COMM_WORLD.size != expected_size:
        raise InputError(
            f"The launcher started {expected_size} ranks, but each is in a world of {MPI.COMM_WORLD.size}: "
            f"that mpirun does not belong to the {MPI.get_vendor()[0]} that mpi4py uses. "
            f"Use the mpirun in {Path(sys.executable).parent}, or run without mpirun and give --tp_size."
        )
    control = Control(MPI.COMM_WORLD)
    _unlink_shared_memory(control)
    return control


def serve(control: "Control", start: Start, watchdog: Watchdog, channel: Channel | None) -> None:
    """Load the model, and run it until the frontend is done.

    The leader, which is the rank with a `channel`, runs the step loop. The other ranks follow its commands.
    """
    from tp_engine.engine import pipeline, service
    from tp_engine.launch import loading

    def tell_front(message: Status | Ready | Fatal) -> None:
        if channel:
            with contextlib.suppress(ConnectionError):  # The leader will find that the front has gone.
                channel.send(message)

    try:
        loaded, ready = loading.load(control, start, tell_front)
        if start.stands_by:
            assert loaded.memory is not None
            loaded.memory.prepare_to_take_over()
            tell_front(ready)
            take_over = _stand_by(control, channel)
            start.stats = take_over.stats
            loaded.memory.attach_cache(take_over.cache)
            ready = loading.ready_of(loaded)
    except TpEngineError as error:
        tell_front(Fatal.of(error))
        return
    runner = loaded.runner
    watchdog.position = lambda: Position(runner.step, runner.collectives_entered, runner.stages_passed)
    gc.freeze()  # A collection would walk all of torch, while streams may be waiting for this world.
    gc.enable()
    if channel:
        tell_front(ready)
        leader = service.Service(start, loaded, channel)
        try:
            leader.run()
        except TpEngineError as error:
            tell_front(Fatal.of(error))
        leader.ranks.stop()
    else:
        pipeline.take_commands(loaded.control, runner)
    watchdog.position = Position
    runner.close()


def crash(rank: int) -> NoReturn:
    """Print the current exception and exit, for an error that cannot be handled as a failed step.

    mpirun then ends the other ranks.
    """
    report = f"tp-engine: rank {rank} cannot go on:\n{traceback.format_exc()}"
    print(report, end="", file=sys.stderr, flush=True)
    os._exit(1)


def _unlink_shared_memory(control: "Control") -> None:
    """Unlink Open MPI's shared memory segments once every rank has mapped them.

    Otherwise a killed rank would leave its segment in /dev/shm.
    """
    control.comm.alltoall([None] * control.size)
    control.comm.Barrier()
    for mapping in psutil.Process().memory_maps():
        path = Path(mapping.path)
        if path.name.startswith("sm_segment."):
            path.unlink(missing_ok=True)


def _connect_to_front(folder: Path) -> Channel:
    try:
        connection = rendezvous.connect(folder)
    except FileNotFoundError as error:
        raise InputError(
            "The front has gone, or is on another host: it must be first in the hostfile."
        ) from error
    return Channel(connection)


def _become_spare(control: "Control", channel: Channel | None) -> None:
    """Preload the engine's code and report it. Followers then sleep until the leader sends a command."""
    preload.load_gently(control.comm.bcast(channel.receive_preload() if channel else None))
    control.agree(None)
    if channel:
        channel.send(Status("asleep"))
        return
    _sleep_until_message(control)


def _stand_by(control: "Control", channel: Channel | None) -> TakeOver:
    """Sleep until the front tells this world to take the place of a lost one."""
    take_over: TakeOver
    if channel:
        take_over = channel.receive_take_over()
        for follower in range(1, control.size):
            control.comm.send(take_over, follower)
    else:
        _sleep_until_message(control)
        take_over = control.comm.recv(source=0)
    return take_over


def _sleep_until_message(control: "Control") -> None:
    while not control.comm.iprobe(source=0):  # `Control.receive` would look five times as often.
        time.sleep(SPARE_POLL_SECONDS)


def _run(rank: int, size: int, folder: Path, is_spare: bool) -> None:
    watchdog = Watchdog(rank, prints_heartbeats=True)
    channel = _connect_to_front(folder) if rank == 0 else None
    control = join_world(size)
    if is_spare:
        _become_spare(control, channel)
    import tp_engine.launch.loading  # noqa: F401  (torch loads while the front resolves the model)

    if channel:
        start = channel.receive_start()
        control.send(start)
    else:
        start = control.receive()
    serve(control, start, watchdog, channel)

    from mpi4py import MPI

    MPI.Finalize()


def main(folder: Path, size: int, is_spare: bool) -> NoReturn:
    # systemd sends SIGTERM to every process of a service. The front drains first, and then ends the ranks.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # The kernel kills this rank when its parent ends, even if the rank is stopped or stuck with the GIL.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    faulthandler.enable()  # Its report tells the front that this rank crashed, and was not killed.
    gc.disable()  # Until the imports and the load are done; they make little garbage.
    rank = int(os.environ[RANK_VARIABLE])
    try:
        _run(rank, size, folder, is_spare)
    except (EOFError, ConnectionError):  # The front has gone.
        os._exit(1)
    except InputError as error:
        print(f"tp-engine: {error}", file=sys.stderr, flush=True)
        os._exit(error.exit_status)
    except BaseException:
        crash(rank)
    os._exit(0)  # Tearing down torch takes most of a second, and saves nothing.


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), is_spare=GENTLY in sys.argv[3:])
