"""The leader's side of constrained output: ask the grammar process for masks, and never wait long for them.

With overlap, a step's masks are built while its forward runs. A sequence whose mask has not come sits out the
step. Its grammar sees only committed tokens, so it needs no roll-back.
"""

import socket
import subprocess
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue

import msgspec

from tp_engine.engine import grammar_process
from tp_engine.engine.grammar_process import Answer, Ask, Close, Open, Setup
from tp_engine.messages import Finish, FinishReason
from tp_engine.scheduler.scheduler import Scheduler
from tp_engine.scheduler.sequence import Sequence

MAX_DEATHS = 3  # Of the process, while one question is open. Then that question is taken for the cause.
MAX_ANSWER_SECONDS = 300


class GrammarProcess:
    """A running process. Threads do the reading and writing, so that the step loop blocks in neither."""

    def __init__(self, setup: Setup) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            # Run by its path, it imports none of the engine. In a group of its own, Ctrl-C spares it.
            command = [sys.executable, "-P", grammar_process.__file__]
            self.process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, process_group=0
            )
        self.answers: SimpleQueue[Answer | None] = SimpleQueue()  # None says that the process has ended.
        self._connection = Connection(ours.detach())
        self._writer = ThreadPoolExecutor(1, "grammar questions")
        self._reader = threading.Thread(target=self._read, name="grammar answers", daemon=True)
        self._reader.start()
        self.send(setup)

    def send(self, message: Setup | list[Open | Ask | Close]) -> None:
        self._writer.submit(self._connection.send_bytes, msgspec.msgpack.encode(message))

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._writer.shutdown(cancel_futures=True)
        self._reader.join()
        self._connection.close()

    def _read(self) -> None:
        decoder = msgspec.msgpack.Decoder(Answer)
        try:
            while True:
                self.answers.put(decoder.decode(self._connection.recv_bytes()))
        except (EOFError, OSError):
            self.answers.put(None)


@dataclass
class Follower:
    """A sequence whose grammar the process follows."""

    seq: Sequence
    tokens_sent: int  # Counting the prompt, which is never sent.
    seconds: float = float("inf")  # What its last answer took.
    deaths: int = 0


class Grammars:
    """Gives each sequence that has a grammar its masks, and ends it when the grammar does."""

    def __init__(self, setup: Setup, scheduler: Scheduler) -> None:
        self.setup = setup
        self.scheduler = scheduler
        self.process = GrammarProcess(setup)
        self._followers: dict[int, Follower] = {}
        self._unanswered: dict[int, float] = {}  # When each was asked, oldest first.

    @property
    def is_busy(self) -> bool:
        return bool(self._unanswered)

    def update(self, patience: float, may_wait: bool) -> list[Finish]:
        """Ask for the masks that are due. Wait up to `patience` seconds for those that were so quick."""
        asked = self._ask()
        expected = {follower.seq.id for follower in asked if may_wait and follower.seconds < patience}
        deadline = time.perf_counter() + patience
        finished = self.collect(0)
        while not expected.isdisjoint(self._unanswered) and (left := deadline - time.perf_counter()) > 0:
            finished += self.collect(left)
        for follower in self._followers.values():
            follower.seq.has_slow_masks = follower.seconds >= patience
        return finished

    def collect(self, wait: float) -> list[Finish]:
        """Take the answers that have come, after waiting up to `wait` seconds for the first."""
        finished = self._end_overdue()
        while True:
            try:
                answer = self.process.answers.get(timeout=wait)
            except Empty:
                break
            wait = 0
            if answer is None:
                finished += self._replace_process()
            elif finish := self._take(answer):
                finished.append(finish)
        for finish in finished:
            self.scheduler.remove(finish.id)
        return finished

    def close(self) -> None:
        self.process.close()

    def _ask(self) -> list[Follower]:
        messages: list[Open | Ask | Close] = [*self._close_ended(), *self._open_new()]
        due = [follower for follower in self._followers.values() if not follower.seq.has_asked_for_masks]
        for follower in due:
            seq = follower.seq
            messages.append(Ask(seq.id, seq.tokens[follower.tokens_sent :].tolist(), seq.drafts))
            follower.tokens_sent = len(seq.tokens)
            seq.has_asked_for_masks = True
            self._unanswered[seq.id] = time.monotonic()
        if messages:
            self.process.send(messages)
        return due

    def _close_ended(self) -> list[Close]:
        ended = [id for id, follower in self._followers.items() if follower.seq.is_over]
        for id in ended:
            del self._followers[id]
            self._unanswered.pop(id, None)
        return [Close(id) for id in ended]

    def _open_new(self) -> list[Open]:
        """A grammar is compiled only once its request could be admitted."""
        new = {seq.id: seq for seq in self.scheduler.awaiting_masks if not seq.is_over}
        new = {id: seq for id, seq in new.items() if id not in self._followers}
        self._followers.update({id: Follower(seq, seq.request.prompt_len) for id, seq in new.items()})
        return _openings(list(new.values()))

    def _take(self, answer: Answer) -> Finish | None:
        follower = self._followers.get(answer.id)
        self._unanswered.pop(answer.id, None)
        if follower is None or follower.seq.is_over:
            return None
        follower.seconds = answer.seconds
        follower.deaths = 0
        seq = follower.seq
        if answer.error:
            return Finish(seq.id, FinishReason.ERROR, f"the grammar failed: {answer.error}")
        if not answer.masks:
            return Finish(seq.id, FinishReason.STOP)
        if seq.request.prompt_len < len(seq.tokens) == seq.request.max_len:
            return Finish(seq.id, FinishReason.LENGTH)
        seq.masks = answer.masks
        del seq.drafts[len(answer.masks) - 1 :]
        return None

    def _end_overdue(self) -> list[Finish]:
        """A thread cannot be stopped, so the whole process is replaced."""
        oldest = next(iter(self._unanswered), None)
        if oldest is None or time.monotonic() - self._unanswered[oldest] <= MAX_ANSWER_SECONDS:
            return []
        overdue = self._followers[oldest].seq
        finished = []
        if not overdue.is_over:
            error = f"the grammar took over {MAX_ANSWER_SECONDS} seconds for one token"
            finished.append(Finish(oldest, FinishReason.ERROR, error))
            self.scheduler.remove(oldest)
        return finished + self._replace_process()

    def _replace_process(self) -> list[Finish]:
        """The process held nothing that the sequences' tokens cannot rebuild."""
        self.process.close()
        self.process = GrammarProcess(self.setup)
        self.process.send([*_openings([follower.seq for follower in self._followers.values()])])
        finished = []
        for id, follower in self._followers.items():
            follower.tokens_sent = follower.seq.request.prompt_len
            if id in self._unanswered and not follower.seq.is_over:
                follower.seq.has_asked_for_masks = False
                follower.deaths += 1
                if follower.deaths == MAX_DEATHS:
                    finished.append(
                        Finish(id, FinishReason.ERROR, "the grammar ends the process that runs it")
                    )
        self._unanswered.clear()
        return finished


def _openings(sequences: list[Sequence]) -> list[Open]:
    ids_of: defaultdict[str, list[int]] = defaultdict(list)
    for seq in sequences:
        assert seq.request.grammar is not None
        ids_of[seq.request.grammar].append(seq.id)
    return [Open(grammar, ids) for grammar, ids in ids_of.items()]
