"""The leader's side of structured output: it gets token masks from the grammar process without blocking long.

With overlap, a step's masks are computed while its forward pass runs. A sequence whose mask is late is left
out of the step. A grammar sees only committed tokens, so it needs no roll-back, and a new process can rebuild
its state.

All grammars share one process until that dies. Any grammar with an unanswered request may be the cause, so
half of those move to a process of their own, and the bisection goes on at each death. A request fails only
once its grammar has crashed a process that ran no other.
"""

import itertools
import os
import signal
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue

import msgspec
import psutil

from tp_engine.messages import GRAMMAR_FAILED, Finish, FinishReason
from tp_engine.processes import CRASH_SIGNALS, Helper, StallWatch, cpu_seconds
from tp_engine.scheduler.scheduler import Scheduler
from tp_engine.scheduler.sequence import Sequence
from tp_engine.structured_output import mask_process
from tp_engine.structured_output.mask_process import Answer, Ask, Close, Open, Setup

MAX_PROCESSES = 4  # Further suspects wait for one of these to finish.
MAX_LOSSES = 3  # How often in a row a grammar's own process may be killed from outside.
# The CPU time that a process may use while one question is open, and once that question's request has ended.
MAX_ANSWER_CPU_SECONDS = 30.0
MAX_ABANDONED_CPU_SECONDS = 5.0
WATCH_SECONDS = 0.25


class Death(Enum):
    """Why a grammar process ended."""

    LOST = auto()  # It was killed or stopped from outside.
    CRASHED = auto()  # It ran out of memory or of stack.
    OVERDUE = auto()
    ABANDONED = auto()  # It was busy with a request that had ended, and a thread cannot be stopped.


@dataclass
class Question:
    """A request for masks that the grammar process has not answered yet."""

    seq: Sequence
    cpu_seconds_at_start: float | None = None  # The process's, when its watcher first saw the question.


class GrammarProcess:
    """A handle on one grammar process. Threads do its I/O and watch it, so the step loop never blocks."""

    def __init__(self, setup: Setup, inbox: "SimpleQueue[Answer | GrammarProcess]") -> None:
        """`inbox` gets the answers, and then this object once the process has ended."""
        self._helper = Helper(mask_process.__name__)
        self.process = self._helper.process
        self.questions: dict[int, Question] = {}  # By key, oldest first.
        self.grammars_seen: set[int] = set()  # Up to two hashes, to tell whether a grammar ran alone.
        self._inbox = inbox
        self._killed_for: Death | None = None
        self._has_ended = threading.Event()
        self._connection = Connection(os.dup(self._helper.socket.fileno()))
        self._writer = ThreadPoolExecutor(1, "grammar questions")
        self._threads = [
            threading.Thread(target=self._read, name="grammar answers", daemon=True),
            threading.Thread(target=self._watch, name="grammar watcher", daemon=True),
        ]
        for thread in self._threads:
            thread.start()
        self.send(setup)

    def send(self, message: Setup | list[Open | Ask | Close]) -> None:
        self._writer.submit(self._connection.send_bytes, msgspec.msgpack.encode(message))

    def close(self) -> Death:
        """End the process if it is still running, and say why it ended."""
        status = self._helper.close()
        self._writer.shutdown(cancel_futures=True)
        for thread in self._threads:
            thread.join()
        self._connection.close()
        return self._killed_for or (Death.CRASHED if -status in CRASH_SIGNALS else Death.LOST)

    def _read(self) -> None:
        decoder = msgspec.msgpack.Decoder(Answer)
        try:
            while True:
                answer = decoder.decode(self._connection.recv_bytes())
                self.questions.pop(answer.id, None)
                self._inbox.put(answer)
        except (EOFError, OSError):
            self._has_ended.set()
            self._inbox.put(self)

    def _watch(self) -> None:
        """Kill the process if it stalls or uses too much CPU time. A busy machine causes neither."""
        stall_watch = None
        while not self._has_ended.wait(WATCH_SECONDS):
            questions = list(self.questions.values())
            stall_watch = (stall_watch or StallWatch(self.process)) if questions else None
            if stall_watch is None:
                continue
            self._killed_for = Death.LOST if stall_watch.has_stalled() else self._overrun(questions)
            if self._killed_for:
                with suppress(psutil.NoSuchProcess):
                    self.process.send_signal(signal.SIGKILL)
                return

    def _overrun(self, questions: list[Question]) -> Death | None:
        now = cpu_seconds(self.process)
        for question in questions:
            if question.cpu_seconds_at_start is None:
                question.cpu_seconds_at_start = now
            used = now - question.cpu_seconds_at_start
            if question.seq.is_over and used > MAX_ABANDONED_CPU_SECONDS:
                return Death.ABANDONED
            if used > MAX_ANSWER_CPU_SECONDS:
                return Death.OVERDUE
        return None


@dataclass
class Follower:
    """The leader's record of one sequence that has a grammar."""

    key: int  # Its id in the messages. A sequence that leaves and comes back gets a new one.
    seq: Sequence
    grammar: str
    is_open: bool = False  # Whether the running process has been told of it.
    tokens_sent: int = 0  # Counting the prompt, which is never sent.
    seconds: float = float("inf")  # The time that its last answer took.
    losses: int = 0


@dataclass(eq=False)
class Group:
    """Sequences whose grammars share a process."""

    followers: dict[int, Follower] = field(default_factory=dict)  # By key.
    process: GrammarProcess | None = None
    grammars: frozenset[str] = frozenset()  # The suspects that were moved here. The first group has none.


class Grammars:
    """Gives each sequence that has a grammar its masks, and ends it when the grammar does."""

    def __init__(self, setup: Setup, scheduler: Scheduler) -> None:
        self.setup = setup
        self.scheduler = scheduler
        self._inbox: SimpleQueue[Answer | GrammarProcess] = SimpleQueue()
        self.groups = [Group(process=GrammarProcess(setup, self._inbox))]  # New grammars join the first.
        self._keys = itertools.count()
        self._followed: set[Sequence] = set()
        self._unanswered: dict[int, Follower] = {}  # By key, oldest first.

    @property
    def is_busy(self) -> bool:
        return bool(self._unanswered) or len(self.groups) > MAX_PROCESSES

    def update(self, patience: float, may_wait: bool) -> list[Finish]:
        """Request the masks that are due, and return the sequences that their grammars have finished.

        If `may_wait`, wait up to `patience` seconds for the sequences whose last mask took less than that.
        """
        asked = self._ask()
        expected = {follower.key for follower in asked if may_wait and follower.seconds < patience}
        deadline = time.perf_counter() + patience
        finished = self.collect(0)
        while not expected.isdisjoint(self._unanswered) and (left := deadline - time.perf_counter()) > 0:
            finished += self.collect(left)
        for group in self.groups:
            for follower in group.followers.values():
                follower.seq.has_slow_masks = follower.seconds >= patience
        return finished

    def collect(self, wait: float) -> list[Finish]:
        """Apply the answers that have come, waiting up to `wait` seconds for the first.

        Returns the sequences that have finished, which are also removed from the scheduler.
        """
        finished = []
        while True:
            try:
                news = self._inbox.get(timeout=wait)
            except Empty:
                break
            wait = 0
            if isinstance(news, GrammarProcess):
                finished += self._recover(news)
            elif finish := self._take(news):
                finished.append(finish)
        for finish in finished:
            self.scheduler.remove(finish.id)
        return finished

    def close(self) -> None:
        for group in self.groups:
            if group.process:
                group.process.close()

    # Questions and answers.

    def _ask(self) -> list[Follower]:
        self._follow_new()
        for group in list(self.groups):
            self._drop_ended(group)
        return [follower for group in self.groups[:MAX_PROCESSES] for follower in self._ask_in(group)]

    def _follow_new(self) -> None:
        """Start tracking new sequences. A grammar is compiled only once its request could be admitted."""
        for seq in self.scheduler.awaiting_masks:
            if seq.is_over or seq in self._followed:
                continue
            assert seq.request.grammar is not None
            follower = Follower(next(self._keys), seq, seq.request.grammar)
            group = next((it for it in self.groups if follower.grammar in it.grammars), self.groups[0])
            group.followers[follower.key] = follower
            self._followed.add(seq)

    def _drop_ended(self, group: Group) -> None:
        ended = [follower for follower in group.followers.values() if follower.seq.is_over]
        for follower in ended:
            del group.followers[follower.key]
            self._unanswered.pop(follower.key, None)
            self._followed.remove(follower.seq)
        if not group.followers and group is not self.groups[0]:
            self.groups.remove(group)
            if group.process:
                group.process.close()
        elif group.process and ended:
            group.process.send([Close(follower.key) for follower in ended if follower.is_open])

    def _ask_in(self, group: Group) -> list[Follower]:
        due = [follower for follower in group.followers.values() if not follower.seq.has_asked_for_masks]
        if not due:
            return []
        process = group.process = group.process or GrammarProcess(self.setup, self._inbox)
        messages: list[Open | Ask | Close] = [*_open(process, [it for it in due if not it.is_open])]
        for follower in due:
            seq = follower.seq
            messages.append(Ask(follower.key, seq.tokens[follower.tokens_sent :].tolist(), seq.drafts))
            follower.tokens_sent = len(seq.tokens)
            seq.has_asked_for_masks = True
            self._unanswered[follower.key] = follower
            process.questions[follower.key] = Question(seq)
        process.send(messages)
        return due

    def _take(self, answer: Answer) -> Finish | None:
        follower = self._unanswered.pop(answer.id, None)
        if follower is None or follower.seq.is_over:
            return None
        follower.seconds = answer.seconds
        follower.losses = 0
        seq = follower.seq
        if answer.error:
            return Finish(seq.id, FinishReason.ERROR, f"{GRAMMAR_FAILED}: {answer.error}")
        if not answer.masks:
            return Finish(seq.id, FinishReason.STOP)
        if seq.request.prompt_len < len(seq.tokens) == seq.request.max_len:
            return Finish(seq.id, FinishReason.LENGTH)
        seq.masks = answer.masks
        del seq.drafts[len(answer.masks) - 1 :]
        return None

    # When a process dies.

    def _recover(self, process: GrammarProcess) -> list[Finish]:
        """Handle a process's death: mark its open questions to be asked again, and bisect their grammars."""
        group = next((group for group in self.groups if group.process is process), None)
        if group is None:  # Its group had finished, so it was closed.
            return []
        death = process.close()
        group.process = None
        for follower in group.followers.values():
            follower.is_open = False
            follower.seconds = float("inf")
        owed = [follower for key, follower in self._unanswered.items() if key in group.followers]
        for follower in owed:
            del self._unanswered[follower.key]
            follower.seq.has_asked_for_masks = False
        suspects = [follower for follower in owed if not follower.seq.is_over]
        if death is Death.ABANDONED or not suspects:
            return []
        if len(process.grammars_seen) == 1:
            return [finish for follower in suspects if (finish := _blame(follower, death))]
        self._set_apart(group, suspects)
        return []

    def _set_apart(self, group: Group, suspects: list[Follower]) -> None:
        """Move half of the suspects' grammars to a new group: those that had been at work the longest."""
        grammars = list(dict.fromkeys(follower.grammar for follower in suspects))
        moving = frozenset(grammars[: (len(grammars) + 1) // 2])
        followers = {key: it for key, it in group.followers.items() if it.grammar in moving}
        if len(followers) < len(group.followers):
            group.followers = {key: it for key, it in group.followers.items() if key not in followers}
            group.grammars -= moving
            self.groups.append(Group(followers, grammars=moving))


def _open(process: GrammarProcess, followers: list[Follower]) -> list[Open]:
    """Return the messages that open these sequences in a process, with each grammar's text sent once."""
    keys_of: defaultdict[str, list[int]] = defaultdict(list)
    for follower in followers:
        follower.is_open = True
        follower.tokens_sent = follower.seq.request.prompt_len
        keys_of[follower.grammar].append(follower.key)
        if len(process.grammars_seen) < 2:
            process.grammars_seen.add(hash(follower.grammar))
    return [Open(grammar, keys) for grammar, keys in keys_of.items()]


def _blame(follower: Follower, death: Death) -> Finish | None:
    """Fail a sequence whose grammar was alone in a process that died, or return None to try it again."""
    if death is Death.CRASHED:
        error = f"{GRAMMAR_FAILED}: it ran out of memory, or crashed the process that ran it"
    elif death is Death.OVERDUE:
        error = f"{GRAMMAR_FAILED}: it took over {MAX_ANSWER_CPU_SECONDS:g} seconds of CPU time for one token"
    else:
        follower.losses += 1
        if follower.losses < MAX_LOSSES:
            return None
        error = f"the process that runs the grammar was lost {MAX_LOSSES} times in a row"
    return Finish(follower.seq.id, FinishReason.ERROR, error)
