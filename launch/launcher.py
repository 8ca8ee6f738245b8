"""How the front starts the ranks of a world."""

import asyncio
import os
import signal
from pathlib import Path

from tp_engine.config import EngineOptions
from tp_engine.errors import InputError
from tp_engine.launch import mpirun
from tp_engine.launch.watchdog import RANK_MODULE

GENTLY = "--gently"  # Tells a rank that its world begins as a spare.
MAX_OUTPUT_LINE_BYTES = 2**24
# In place of what mpirun would set. With no peer, it needs neither a port nor a file in /dev/shm.
ONLY_RANK = {
    mpirun.RANK_VARIABLE: "0",
    mpirun.SIZE_VARIABLE: "1",
    "OMPI_MCA_btl": "self",
    "OMPI_MCA_pml": "ob1",
}


class Launcher:
    """Starts every world of a job as it started the first, whatever has changed in this process since.

    One rank needs no mpirun, unless the user has arguments for it. That rank is still a process of its own.
    """

    def __init__(self, options: EngineOptions, size: int) -> None:
        self._environment = dict(os.environ)
        self._working_folder = _working_folder()
        self._user_wants_mpirun = bool(options.hostfile or options.mpirun_args)
        self._mpirun = None
        if self.uses_mpirun(size):
            self._mpirun = mpirun.Mpirun(options.hostfile, options.mpirun_args)

    @property
    def spans_hosts(self) -> bool:
        return self._mpirun is not None and not self._mpirun.on_one_host

    def uses_mpirun(self, size: int) -> bool:
        return size > 1 or self._user_wants_mpirun

    def warn_if_exposed(self) -> None:
        if self._mpirun:
            self._mpirun.warn_if_exposed()

    async def start(self, size: int, folder: Path, is_spare: bool) -> asyncio.subprocess.Process:
        """mpirun, or the only rank. `folder` is the world's own, where the leader finds the front."""
        module = [RANK_MODULE, str(folder), str(size), *([GENTLY] if is_spare else [])]
        environment = self._environment
        if self.uses_mpirun(size):
            command = self._mpirun_command(size, module, folder)
        else:
            command = mpirun.python_command(module)
            environment = environment | ONLY_RANK

        # systemd sends SIGTERM to every process of a service, and mpirun would end the ranks in the middle of
        # the drain. It inherits this thread's mask.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        return await asyncio.create_subprocess_exec(
            *command,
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

    def _mpirun_command(self, size: int, module: list[str], folder: Path) -> list[str]:
        assert self._mpirun is not None
        if self._mpirun.hosts is None:
            return self._mpirun.command(size, module, hostfile=None)
        hostfile = folder / "hostfile"
        hostfile.write_text(self._mpirun.hosts)
        return self._mpirun.command(size, module, str(hostfile))


def launchers_of_replicas(options: EngineOptions, size: int) -> list[Launcher]:
    """One for each replica. Replicas on the same host have the same one."""
    launcher = Launcher(options, size)
    if options.dp_size > 1 and launcher.spans_hosts:
        raise InputError("Replicas run on the front's own host. Start a server on each host.")
    return [launcher] * options.dp_size


def _working_folder() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:
        return Path("/")
