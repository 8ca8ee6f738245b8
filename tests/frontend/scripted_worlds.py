"""Worlds that are only objects, under the real supervisor."""

import asyncio
from contextlib import asynccontextmanager
from copy import copy
from itertools import count
from types import SimpleNamespace
from unittest.mock import Mock, patch

from msgspec.structs import replace

from tp_engine.config import EngineOptions
from tp_engine.declarations.stages import WorldShape
from tp_engine.engine.handshake import Preload, Ready, Start, Status
from tp_engine.frontend.choice import Choice
from tp_engine.frontend.input_processor import Job
from tp_engine.frontend.replicas.router import prefix_hashes
from tp_engine.frontend.stats_logger import StatsLogger
from tp_engine.frontend.supervisor import growth, restart_policy, spare, world_starter
from tp_engine.frontend.supervisor.supervisor import Supervisor
from tp_engine.frontend.supervisor.suspects import Origin
from tp_engine.frontend.supervisor.world import Loss, World, WorldLost
from tp_engine.messages import (
    Began,
    CacheChanges,
    CachedPage,
    Cancel,
    FailureKind,
    Finish,
    FinishReason,
    Progress,
    Request,
    RequestParams,
    Stats,
    Withdraw,
    Withdrawn,
)

POISON = 295
LENGTH = 300
PAGE = 4
HASHING = SimpleNamespace(page_size=PAGE, hashes_next_token=False, long_rope_after=0)
_ids = count()


class ScriptedWorld(World):
    """Gives every request its position as its next token. A subclass says when it is lost."""

    device = "cpu"
    batch = 1000
    context = 1000
    origin = Origin.UNKNOWN

    def __init__(self, size, launcher, options, is_spare=False):
        super().__init__(size)
        self.is_spare = is_spare
        self.start = None
        self.requests = {}
        self.gained = {}  # By every request that it was ever sent.
        self.has_announced = False
        self.has_ended = False
        self.replies = []

    def dies_now(self):
        return False

    def ready(self):
        limits = SimpleNamespace(
            max_seq_len=self.context, max_batch_size=self.batch, is_pooling=False, **vars(HASHING)
        )
        plan = Mock(limits=limits, pages=1000, host_pages=0, advice=[], shape=WorldShape(self.size, 1))
        plan.ranks = [SimpleNamespace(budget=10, total=4, terms={"KV pool": 1})]
        plan.spare_bytes = 1 if self.start.options.spare_world else 0
        return Ready(plan, [self.device] * self.size, {})

    async def launch(self):
        type(self).launches += 1
        self.worlds.append(self)

    async def connected(self):
        pass

    def first_account(self):
        return super().first_account()._replace(origin=self.origin)

    async def why_lost(self):
        return Loss(FailureKind.LOST, [0], "rank 0 died")

    async def end(self):
        self.has_ended = True

    def hang_up(self):
        self.is_lost.set()

    def send(self, message):
        match message:
            case Preload():
                self.replies.append(Status("asleep"))
            case Start():
                self.start = message
                self.stats = copy(message.stats)
                self.replies.append(self.ready())
            case _:
                for command in message:
                    self.take(command)

    def take(self, command):
        match command:
            case Request(id):
                self.requests[id] = command
                self.gained[id] = 0
            case Cancel(id):
                self.requests.pop(id, None)
            case Withdraw(ids):
                self.replies.append(self.step())  # It crosses a step, which may give them tokens.
                for id in ids:
                    self.requests.pop(id, None)
                self.replies.append(Withdrawn(ids))

    async def receive(self):
        if self.is_ready:
            await asyncio.sleep(0)
        while not (self.replies or self.requests or self.is_lost.is_set()):
            await asyncio.sleep(0)
        if self.replies:
            return self.replies.pop(0)
        self.has_announced = not self.has_announced
        if self.is_lost.is_set() or self.dies_now():
            raise WorldLost
        return Began(1, list(self.requests)[: self.batch]) if self.has_announced else self.step()

    def step(self):
        progress = Progress(cache_changes=CacheChanges([]))
        for id, request in list(self.requests.items())[: self.batch]:
            position = len(request.tokens) + self.gained[id]
            progress.ids.append(id)
            progress.tokens.append(position)
            self.gained[id] += 1
            if position + 1 == request.max_len:
                progress.finished.append(Finish(id, FinishReason.LENGTH))
                del self.requests[id]
                whole = replace(request, tokens=[*request.tokens, *range(len(request.tokens), position)])
                hashes = prefix_hashes(whole, HASHING)
                progress.cache_changes.pages += [CachedPage(hash, "device") for hash in hashes]
        self.stats.output_tokens += len(progress.tokens)
        self.stats.waiting = max(0, len(self.requests) - self.batch)
        progress.stats = copy(self.stats)
        return progress


def job_of(prompt, n=1, length=LENGTH, salt=b""):
    params = RequestParams()
    shared = {
        "prompt_len": len(prompt),
        "max_len": len(prompt) + length,
        "params": params,
        "cache_salt": salt,
    }
    requests = [Request(next(_ids), prompt, seed=0, **shared) for _ in range(n)]
    return Job(None, prompt, [Choice(request, 0, None) for request in requests], "id")


def is_whole(job):
    """Every token came, and none came twice."""
    request = job.choices[0].request
    wanted = list(range(request.prompt_len, request.max_len))
    return all(output.token_ids == wanted and not output.error for output in job.result().outputs)


async def until(condition):
    async with asyncio.timeout(100):  # It only ends a test that would hang.
        while not condition():
            await asyncio.sleep(0)


async def finish(front, jobs=()):
    front.submit(jobs)
    await until(lambda: not front.open_sequences)


@asynccontextmanager
async def supervising(world_type, size=1, launcher=None, **given):
    """A supervisor that is ready, and never pauses. The type's `worlds` are all those that it launches."""
    options = EngineOptions(model="scripted", **given)
    front = Supervisor(options, size, [launcher or Mock()] * options.dp_size, StatsLogger(options.dp_size))
    world_type.front = front
    world_type.worlds = []
    world_type.launches = 0
    with (
        patch.object(world_starter, "LaunchedWorld", world_type),
        patch.multiple(spare, LaunchedWorld=world_type, FIRST_PAUSE=0),
        patch.multiple(growth, FIRST_PAUSE=0, POLL_SECONDS=0),
        patch.multiple(
            restart_policy, MAX_LAUNCH_PAUSE=0, PAUSES_AT_SAME_SIZE=(0, 0, 0, 0), PAUSE_BEFORE_LAST_TRY=0
        ),
    ):
        start = Start(options, None, None, Stats())
        task = asyncio.create_task(front.run(asyncio.sleep(0, start), on_ready=lambda: None))
        try:
            await until(lambda: front.has_started or task.done())
            yield front
        finally:
            task.cancel()
            await asyncio.wait([task])
    assert all(world.has_ended for world in world_type.worlds)
