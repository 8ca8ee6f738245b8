"""Launches the ranks of a world as a child process of the frontend, through mpirun if needed."""

import asyncio
import logging
import os
import signal
import socket
from pathlib import Path

from tp_engine.config import EngineOptions
from tp_engine.errors import InputError
from tp_engine.launch import mpirun
from tp_engine.launch.hostfiles import deal_hosts, hostfile_text
from tp_engine.launch.rendezvous import NETWORK_VARIABLE, Address
from tp_engine.processes import Lifeline
from tp_engine.user_files.temporary import has_room

log = logging.getLogger("tp_engine")

RANK_MODULE = "tp_engine.launch.rank"
SHARED_MEMORY = Path("/dev/shm")
SHARED_SEGMENT_BYTES = 20 * 2**20  # Open MPI wants room for a rank's segment of 16 MiB, and a little more.
GENTLY = "--gently"  # Tells a rank that its world begins as a spare.
MAX_OUTPUT_LINE_BYTES = 2**24
# The environment of a single rank that runs without mpirun. With no peer, it needs neither a port nor a file
# in /dev/shm.
ONLY_RANK = {
    mpirun.RANK_VARIABLE: "0",
    mpirun.SIZE_VARIABLE: "1",
    "OMPI_MCA_btl": "self",
    "OMPI_MCA_pml": "ob1",
}


class Launcher:
    """Launches worlds, always with the environment and working folder that it saw when it was created.

    One rank needs no mpirun, unless the user has arguments for it. That rank is still a process of its own.
    """

    def __init__(self, mpirun_args: str, size: int, hosts: str | None, front_host: str | None = None) -> None:
        """`hosts` is the text of a hostfile.

        If this host is not among them, `front_host` is the name by which they reach it.
        """
        self.front_host = front_host
        self._environment = dict(os.environ)
        self._working_folder = _working_folder()
        self._user_wants_mpirun = hosts is not None or bool(mpirun_args)
        self._mpirun = None
        if self.uses_mpirun(size):
            self._mpirun = mpirun.Mpirun(hosts, mpirun_args)

    @property
    def spans_hosts(self) -> bool:
        return self._mpirun is not None and not self._mpirun.on_one_host

    def uses_mpirun(self, size: int) -> bool:
        return size > 1 or self._user_wants_mpirun

    def warn_if_exposed(self) -> None:
        if self._mpirun:
            self._mpirun.warn_if_exposed()

    async def start(
        self, size: int, address: Address, is_spare: bool
    ) -> tuple[asyncio.subprocess.Process, Lifeline]:
        """Start mpirun, or the only rank. The kernel kills it when the lifeline is cut or the front ends."""
        module = [RANK_MODULE, str(address.folder), str(size), *([GENTLY] if is_spare else [])]
        temporary = address.folder.parent  # It has just been found to have room.
        environment = self._environment | {"TMPDIR": str(temporary)}
        if size > 1 and not has_room(SHARED_MEMORY, SHARED_SEGMENT_BYTES):
            environment = self._without_shared_memory(temporary) | environment
        if address.on_network:
            environment = environment | {NETWORK_VARIABLE: address.on_network}
        if self.uses_mpirun(size):
            command = self._mpirun_command(size, module, address)
        else:
            command = mpirun.python_command(module)
            environment = environment | ONLY_RANK

        lifeline = Lifeline()
        # systemd sends SIGTERM to every process of a service, and mpirun would end the ranks in the middle of
        # the drain. It inherits this thread's mask, which the thread's later children must not.
        already_blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            process = await self._spawn(command, environment, lifeline)
        except BaseException:
            os.close(lifeline.far_end)
            lifeline.cut()
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM} - already_blocked)
        lifeline.tie(-process.pid)
        return process, lifeline

    async def _spawn(
        self, command: list[str], environment: dict[str, str], lifeline: Lifeline
    ) -> asyncio.subprocess.Process:
        return await asyncio.create_subprocess_exec(
            *command,
            pass_fds=[lifeline.far_end],
            cwd=self._working_folder if self._working_folder.is_dir() else "/",
            env=environment,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            # Ctrl-C is for the front, which ends the ranks itself. Linux gives each session a fair share of
            # the cores, so a spare yields only to ranks in its own. ssh must have no terminal to ask on.
            start_new_session=self.spans_hosts,
            process_group=None if self.spans_hosts else 0,
            limit=MAX_OUTPUT_LINE_BYTES,
        )

    def _without_shared_memory(self, temporary: Path) -> dict[str, str]:
        """Say that /dev/shm is unusable, and return the settings with which MPI does without it."""
        log.warning("%s is full or read-only. Make room, or give Docker a larger --shm-size.", SHARED_MEMORY)
        if self.spans_hosts:  # The other hosts may not have this folder.
            return {}
        log.warning("MPI uses files in %s instead, which can be slower. NCCL cannot do that.", temporary)
        return {"OMPI_MCA_btl_sm_backing_directory": str(temporary)}

    def _mpirun_command(self, size: int, module: list[str], address: Address) -> list[str]:
        assert self._mpirun is not None
        if self._mpirun.hosts is None:
            return self._mpirun.command(size, module, hostfile=None)
        hostfile = address.folder / "hostfile"
        hostfile.write_text(self._mpirun.hosts)
        exports = [NETWORK_VARIABLE] if address.on_network else []
        return self._mpirun.command(size, module, str(hostfile), exports)


def launchers_of_replicas(options: EngineOptions, size: int) -> list[Launcher]:
    """Return a launcher for each replica. Replicas on the same host share one."""
    text = mpirun.read_hostfile(options.hostfile) if options.hostfile else None
    launcher = Launcher(options.mpirun_args, size, text)
    if options.dp_size == 1 or not launcher.spans_hosts:
        return [launcher] * options.dp_size
    if text is None:
        raise InputError("Replicas on several hosts need --hostfile, with a line `HOST slots=N` for each.")

    dealt = deal_hosts(text, size, options.dp_size)
    front = dealt[0][0].name
    reachable_as = socket.gethostname() if front in ("localhost", "127.0.0.1") else front
    launchers = {}
    for hosts in dict.fromkeys(dealt):
        front_host = None if hosts[0].name == front else reachable_as
        launchers[hosts] = Launcher(options.mpirun_args, size, hostfile_text(hosts), front_host)
    return [launchers[hosts] for hosts in dealt]


def _working_folder() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:
        return Path("/")
