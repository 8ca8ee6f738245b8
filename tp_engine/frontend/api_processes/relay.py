"""The supervisor's end: it runs the requests of the API processes, and sends each one its tokens."""

import asyncio
import itertools
import socket
from typing import Protocol

from msgspec.structs import replace

from tp_engine.config import EngineOptions
from tp_engine.declarations.model import ModelSpec
from tp_engine.frontend.api_processes.link import Answer, Call, Cancel, Ending, Link, Outputs, Status, Submit
from tp_engine.frontend.choice import Choice
from tp_engine.frontend.input_processor import Job
from tp_engine.frontend.supervisor.supervisor import Supervisor
from tp_engine.messages import Logprob, Request

STATUS_SECONDS = 0.02  # How often the engine's status is compared with the one that was last sent.


class Engine(Protocol):
    """The `EngineClient`. A `Call` may name any of its methods."""

    options: EngineOptions
    spec: ModelSpec


class _Peer:
    """One API process: its open choices, and the outputs that wait to be sent to it."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.choices: dict[int, _RelayedChoice] = {}  # By the ids that the API process gave them.
        self.status: Status | None = None
        self.unsent: Outputs | None = None

    def outputs(self) -> Outputs:
        """Return the message that is being filled. It is sent once the event loop has handled the step."""
        if self.unsent is None:
            self.unsent = Outputs()
            asyncio.get_running_loop().call_soon(self.flush)
        return self.unsent

    def flush(self) -> None:
        if self.unsent is not None:
            self.link.send(self.unsent)
            self.unsent = None


class _RelayedChoice(Choice):
    """A choice that keeps only what a new world needs, and passes everything on to its API process."""

    def __init__(self, request: Request, index: int, peer: _Peer, remote_id: int) -> None:
        super().__init__(request, index, detokenizer=None)
        self._peer = peer
        self._remote_id = remote_id

    def add_prompt_scores(self, scores: list[Logprob]) -> None:
        if self.output.prompt_logprobs is not None:
            self.output.prompt_logprobs += [None] * len(scores)  # `resumed` needs only their number.
        self._peer.outputs().prompt_scores.append((self._remote_id, scores))

    def add(self, token: int, score: Logprob | None) -> bool:
        outputs = self._peer.unsent or self._peer.outputs()
        tokens = self.output.token_ids
        if not tokens or self.history.preemptions or self.history.recoveries:
            outputs.histories[self._remote_id] = self.history, self.output.cached_tokens
        tokens.append(token)
        outputs.tokens.append((self._remote_id, token, score))
        return False

    def finish(self, reason: str, error: str | None = None) -> None:
        self.output.finish_reason = reason
        del self._peer.choices[self._remote_id]
        outputs = self._peer.outputs()
        outputs.histories[self._remote_id] = self.history, self.output.cached_tokens
        outputs.endings.append(Ending(self._remote_id, reason, error, self.pooled))


class Relay:
    """Serves all the API processes, on the supervisor's event loop."""

    def __init__(self, engine: Engine, supervisor: Supervisor, supervising: asyncio.Task[None]) -> None:
        self._engine = engine
        self._supervisor = supervisor
        self._supervising = supervising
        self._peers: set[_Peer] = set()
        self._calls: set[asyncio.Task[None]] = set()
        self._ids = itertools.count()  # Each API process counts from 0, so requests are numbered again.

    async def serve(self, connection: socket.socket) -> None:
        """Serve one API process until it or the engine ends. Its open requests end with it."""
        peer = _Peer(await Link.over(connection))
        self._peers.add(peer)
        reading = asyncio.create_task(self._read(peer))
        try:
            while not (reading.done() or self._supervising.done()):
                self._send_status(peer)
                await asyncio.wait(
                    [reading, self._supervising], timeout=STATUS_SECONDS, return_when="FIRST_COMPLETED"
                )
            if reading.done():
                reading.result()
        finally:
            reading.cancel()
            self._peers.remove(peer)
            self._supervisor.cancel(list(peer.choices.values()))
            peer.flush()
            peer.link.close()

    async def _read(self, peer: _Peer) -> None:
        while (message := await peer.link.receive()) is not None:
            match message:
                case Submit(prompts):
                    group = next(self._ids)
                    self._supervisor.submit(
                        [self._job(peer, it, group) for it in prompts], on_one_replica=True
                    )
                case Cancel(ids):
                    self._supervisor.cancel([peer.choices[id] for id in ids if id in peer.choices])
                case Call():
                    task = asyncio.create_task(self._answer(peer, message))
                    self._calls.add(task)
                    task.add_done_callback(self._calls.discard)

    def _job(self, peer: _Peer, requests: list[Request], group: int) -> Job:
        prompt_id = next(self._ids)
        choices: list[Choice] = []
        for index, remote in enumerate(requests):
            request = replace(remote, id=next(self._ids), prompt_id=prompt_id, group=group)
            peer.choices[remote.id] = choice = _RelayedChoice(request, index, peer, remote.id)
            if choices:  # The choices share one list of prompt logprobs.
                choice.output.prompt_logprobs = choices[0].output.prompt_logprobs
            choices.append(choice)
        return Job(None, requests[0].tokens, choices, str(prompt_id))

    async def _answer(self, peer: _Peer, call: Call) -> None:
        """Run a call on a thread. Every API process is sent what it changed before the caller is answered."""
        try:
            answer = Answer(
                call.number,
                await asyncio.to_thread(getattr(self._engine, call.method), *call.arguments),
                None,
            )
        except Exception as error:  # The API process raises it again.
            answer = Answer(call.number, None, error)
        for each in self._peers:
            self._send_status(each)
        peer.link.send(answer)

    def _send_status(self, peer: _Peer) -> None:
        status = Status(
            self._supervisor.state, self._engine.options, self._engine.spec, self._supervisor.plan
        )
        if peer.status is None or any(new is not old for new, old in zip(status, peer.status, strict=True)):
            peer.status = status
            peer.link.send(status)
