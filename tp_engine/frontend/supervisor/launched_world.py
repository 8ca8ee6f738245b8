"""A world whose ranks the frontend has launched itself, and can therefore watch, kill and replace."""

import asyncio
import os
import re
import signal
import socket
import sys
from collections import deque
from contextlib import ExitStack, suppress

from tp_engine.config import EngineOptions
from tp_engine.engine.channel import ToFront
from tp_engine.frontend.supervisor.hang_detector import TICK_SECONDS, HangDetector
from tp_engine.frontend.supervisor.listener import LeaderListener
from tp_engine.frontend.supervisor.local_ranks import LocalRanks
from tp_engine.frontend.supervisor.suspects import Origin
from tp_engine.frontend.supervisor.world import Loss, Streams, World
from tp_engine.launch import mpirun
from tp_engine.launch.launcher import Launcher
from tp_engine.launch.watchdog import Heartbeat
from tp_engine.messages import FailureKind
from tp_engine.processes import Lifeline

STDERR_TAIL_LINES = 60
# The longest wait for mpirun's report. It names the lost rank as it exits, which takes under a second.
LAST_WORDS_SECONDS = 10
EXIT_SECONDS = 2  # The time that mpirun gets to exit after each signal.
SPARE_DESCRIPTORS = 16  # More than ending a world and launching the next needs.
NOTICE_EDGE = "-" * 40  # mpirun's own notices are between two such lines.
# torch looks up a name for each address that it logs, and a private network has no name server.
HARMLESS_WARNING = "[c10d] The hostname of the client socket cannot be retrieved"
# What faulthandler and CUDA print when a rank's own code crashes it, unlike a kill or a faulty GPU.
CRASH_REPORT = re.compile("Fatal Python error|illegal memory access|device-side assert|misaligned address")


class LaunchedWorld(World):
    """A world that runs as a child process, which is mpirun or the only rank.

    It reads heartbeats from the child's stdout, and keeps the last lines of its stderr to explain a loss.
    """

    def __init__(self, size: int, launcher: Launcher, options: EngineOptions, is_spare: bool = False) -> None:
        super().__init__(size)
        self._is_spare = is_spare
        self._launcher = launcher
        self._hang: Loss | None = None
        self._process: asyncio.subprocess.Process | None = None
        self._ranks = LocalRanks(on_exit=self._stop_reading)
        self._hang_detector = HangDetector(size, options, self._ranks.state_of)
        self._lifeline: Lifeline | None = None
        self._has_heard_leader = False
        self._has_crashed = False
        self._stderr_tail: deque[str] = deque(maxlen=STDERR_TAIL_LINES)
        self._readers: list[asyncio.Task[None]] = []
        self._watcher: asyncio.Task[None] | None = None
        self._is_ending = False
        self._listener = LeaderListener(self._accept)
        self._spare_descriptors = ExitStack()  # Closed once the world is lost.

    async def launch(self) -> None:
        address = await self._listener.open(self._launcher.front_host)
        self._process, self._lifeline = await self._launcher.start(self.size, address, self._is_spare)
        assert self._process.stdout and self._process.stderr
        self._readers.append(asyncio.create_task(self._read_heartbeats(self._process.stdout)))
        self._readers.append(asyncio.create_task(self._read_errors(self._process.stderr)))
        self._watcher = asyncio.create_task(self._watch_for_hang())

    def mark_ready(self) -> None:
        """Also reserve file descriptors for the next world, in case this process uses up all the others."""
        super().mark_ready()
        with suppress(OSError):  # They have run out already, so fewer must do.
            for _ in range(SPARE_DESCRIPTORS):
                self._spare_descriptors.callback(os.close, os.open(os.devnull, os.O_RDONLY))

    async def receive(self) -> ToFront:
        message = await super().receive()
        self._hang_detector.heard_leader()
        if not self._has_heard_leader:  # Its first message shows that every rank has joined.
            self._has_heard_leader = True
            self._find_ranks()
            self._ranks.watch()
        return message

    def seems_sound(self) -> bool:
        return not self._hang_detector.has_doubts

    def first_account(self) -> Loss:
        if self._hang:
            return self._hang
        rank = self._ranks.first_to_exit or 0
        origin = Origin.INSIDE if self._has_crashed else Origin.UNKNOWN
        return Loss(FailureKind.LOST, [rank], f"rank {rank} died", origin=origin)

    async def kill_survivors(self) -> bool:
        """Kill the remaining ranks directly, since mpirun would take half a second to do it."""
        self._spare_descriptors.close()
        if len(self._ranks) < self.size:
            return False
        process = self._process
        assert process is not None
        if not self._hang:  # mpirun blames the first rank that it reaps.
            await self._ranks.wait_until_one_is_reaped(unless=lambda: process.returncode is not None)
        self._ranks.kill()
        await self._ranks.wait_until_dead()
        return True

    async def why_lost(self) -> Loss:
        if self._hang:
            return self._hang
        assert self._process is not None
        exit = asyncio.ensure_future(self._process.wait())
        await asyncio.wait([*self._readers, exit], timeout=LAST_WORDS_SECONDS)
        exit.cancel()
        details = "".join(self._stderr_tail)
        if self._launcher.uses_mpirun(self.size):
            ranks, cause = mpirun.explain_exit(details, self.size)
            return Loss(FailureKind.LOST, ranks, cause, details)
        return Loss(FailureKind.LOST, [0], _explain_only_rank(self._process.returncode, details), details)

    async def end(self) -> None:
        self._is_ending = True
        self._spare_descriptors.close()
        self._listener.close()
        self.hang_up()
        if self._process is None or self._watcher is None:
            return
        self._watcher.cancel()
        self._find_ranks()
        self._ranks.kill()
        # mpirun now exits by itself, after it has ended the ranks on other hosts and tidied up.
        for nudge in (signal.SIGCONT, signal.SIGINT, signal.SIGKILL):
            with suppress(ProcessLookupError, TimeoutError):
                self._process.send_signal(nudge)
                await asyncio.wait_for(self._process.wait(), EXIT_SECONDS)
        if self._lifeline:
            self._lifeline.cut()
        for reader in self._readers:
            reader.cancel()
        await self._ranks.wait_until_dead()  # mpirun does not always wait for them.

    def _find_ranks(self) -> None:
        if self._process and self._process.returncode is None:
            self._ranks.find(self._process.pid, self._launcher.uses_mpirun(self.size))

    def _stop_reading(self) -> None:
        """Handle a rank's exit: `receive` returns what the leader has sent so far, then raises WorldLost."""
        self.is_lost.set()
        _, writer = self._streams.result()
        with suppress(OSError):  # The leader has closed it already.
            writer.get_extra_info("socket").shutdown(socket.SHUT_RD)

    def _accept(self, streams: Streams) -> None:
        if self._streams.done():
            streams[1].close()
        else:
            self._streams.set_result(streams)

    async def _read_heartbeats(self, output: asyncio.StreamReader) -> None:
        async for raw_line in output:
            line = raw_line.decode(errors="replace")
            if heartbeat := Heartbeat.parse(line):
                self._hang_detector.heard_heartbeat(heartbeat)
            else:
                self._pass_on(line)
        self.hang_up()

    async def _read_errors(self, errors: asyncio.StreamReader) -> None:
        """Keep the last lines of stderr for the failure record, and forward all but mpirun's own notices."""
        is_in_notice = False
        async for raw_line in errors:
            line = raw_line.decode(errors="replace")
            self._stderr_tail.append(line)
            if CRASH_REPORT.search(line):
                self._has_crashed = True
            if line.startswith(NOTICE_EDGE):
                is_in_notice = not is_in_notice
            elif not is_in_notice:
                self._pass_on(line)

    def _pass_on(self, line: str) -> None:
        if not self._is_ending and HARMLESS_WARNING not in line:
            with suppress(OSError, ValueError):  # The terminal that the job began in may have gone.
                sys.stderr.write(line)

    async def _watch_for_hang(self) -> None:
        while self._hang is None:
            await asyncio.sleep(TICK_SECONDS)
            if not self._has_heard_leader:
                self._find_ranks()
            is_loading = not (self.is_ready or self.is_asleep)
            self._hang = self._hang_detector.tick(is_loading, self.owes_progress)
        self.hang_up()


def _explain_only_rank(status: int | None, output: str) -> str:
    if status is not None and status < 0:
        return f"rank 0 died on signal {-status} ({signal.strsignal(-status)})"
    last_line = output.strip().rpartition("\n")[2]
    return f"rank 0 died: {last_line}" if last_line else "rank 0 died"
