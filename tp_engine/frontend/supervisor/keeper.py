"""The front's side of the memory that outlives a rank: it runs the keeper, and decides what that holds."""

import asyncio
import itertools
import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tp_engine.engine.handshake import NOT_KEPT, Keep
from tp_engine.keeper import process
from tp_engine.launch import rendezvous
from tp_engine.processes import Lifeline
from tp_engine.user_files.temporary import socket_address

log = logging.getLogger("tp_engine")

POLL_SECONDS = 0.25
SUSPENDED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


class Keeper:
    """The keeper process of the front's host, which all the replicas there share.

    Memory is named by a generation, and the keeper holds only the generations that some replica has leased.
    The front owns the listening socket, so a keeper that dies is replaced at the same address, and the living
    ranks give it their memory again.
    """

    def __init__(self) -> None:
        self._generations = itertools.count()
        self._newest_weights = next(self._generations)  # Replicas share them.
        self._leases: dict[int, Keep] = {}  # By replica.
        self._folder: Path | None = None
        self._listener: socket.socket | None = None
        self._process: psutil.Popen | None = None
        self._commands: socket.socket | None = None
        self._of_process = ExitStack()

    def open(self) -> None:
        """Start the keeper. If that fails, say so, and `lease` will return None."""
        try:
            self._folder = rendezvous.make_folder()
            self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            with socket_address(self._folder, process.SOCKET_NAME) as address:
                self._listener.bind(address)
            self._listener.listen()
            self._start()
        except OSError as error:
            log.warning("%s: the keeper could not start: %s", NOT_KEPT, error)
            self.close()

    async def watch(self) -> None:
        """Replace the keeper whenever it has died or been stopped, until cancelled."""
        while self._folder is not None:
            await asyncio.sleep(POLL_SECONDS)
            with suppress(OSError, psutil.Error):  # With no descriptors to spare, the next turn tries again.
                self._replace_if_lost()

    def lease(self, replica: int) -> Keep | None:
        """Name the host's current weights and a new cache for a replica, in place of what it had."""
        if self._folder is None:
            return None
        return self._set_lease(replica, Keep(self._folder, self._newest_weights, next(self._generations)))

    def lease_of(self, replica: int) -> Keep | None:
        return self._leases.get(replica)

    def with_new_cache(self, replica: int) -> Keep:
        """Let go of a replica's cache, but not of its weights."""
        old = self._leases[replica]
        return self._set_lease(replica, Keep(old.folder, old.weights, next(self._generations)))

    def release(self, replica: int) -> None:
        """Let go of a replica's memory. Others keep the same weights, but no new lease names them."""
        if lease := self._leases.pop(replica, None):
            if lease.weights == self._newest_weights:
                self._newest_weights = next(self._generations)
            self._send_leases()

    def close(self) -> None:
        self._of_process.close()
        if self._listener is not None:
            self._listener.close()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None

    def _set_lease(self, replica: int, lease: Keep) -> Keep:
        self._leases[replica] = lease
        self._send_leases()
        return lease

    def _send_leases(self) -> None:
        wanted = [generation for it in self._leases.values() for generation in (it.weights, it.cache)]
        if self._commands is not None:
            with suppress(OSError):  # It is dead or stopped, and its successor will be told.
                self._commands.send(json.dumps(wanted).encode())

    def _replace_if_lost(self) -> None:
        if self._process is not None:
            if self._process.poll() is None and self._process.status() not in SUSPENDED:
                return
            log.warning("the keeper has died or been stopped, so a new one takes its place")
            self._of_process.close()
        self._start()

    def _start(self) -> None:
        assert self._listener is not None
        commands, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._of_process.enter_context(commands)
        commands.setblocking(False)
        theirs.setblocking(True)
        lifeline = Lifeline()
        self._of_process.callback(lifeline.cut)
        passed = [self._listener.fileno(), lifeline.far_end]
        with theirs:
            try:
                self._process = psutil.Popen(
                    [sys.executable, "-I", "-S", process.__file__, str(self._folder), *map(str, passed)],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    pass_fds=passed,
                    cwd="/",
                    process_group=0,
                )
            except OSError:
                os.close(lifeline.far_end)
                raise
        # When the lifeline is cut, it removes its folder and exits. A stopped one must first be woken.
        lifeline.tie(self._process.pid, with_signal=signal.SIGCONT)
        self._of_process.callback(self._kill)
        self._commands = commands
        self._send_leases()

    def _kill(self) -> None:
        assert self._process is not None
        with suppress(psutil.NoSuchProcess):
            self._process.kill()
        self._process.wait()
        self._process = None
        self._commands = None
