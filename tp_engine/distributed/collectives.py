"""Runs a step's collectives from a list that is declared in advance.

A rank that fails part-way through the forward can then drain the list: it joins the remaining collectives, so
that the other ranks do not hang.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from tp_engine.declarations.buffers import logit_stride
from tp_engine.declarations.collectives import Collective, Exchange
from tp_engine.declarations.shard import Shard
from tp_engine.distributed.links import Links
from tp_engine.distributed.transports import Call, TorchTransport, Transport
from tp_engine.kernels.gemm.interface import InputNorm

BETWEEN_STAGES = (Exchange.SEND, Exchange.RECEIVE)


class Collectives:
    """Tracks one rank's position in a step's list of collectives, and runs them.

    The forward and the drain both take their tensors from the list, so they cannot disagree.
    """

    def __init__(
        self,
        shard: Shard,
        buffers: dict[str, Tensor],
        transport: Transport | None,
        enqueue: Callable[[Callable[[], None]], None],
        links: Links | None = None,
    ) -> None:
        """`transport` is None if a stage has one rank. `enqueue` orders a call among the kernel launches."""
        self.transport = transport
        self.links = links
        self.entered = 0  # The collectives entered since start-up, which the watchdog reads.
        self.done = 0  # The collectives of this list that have completed.
        # A hook for fault injection, called with each collective's index and tensor before it runs.
        self.before: Callable[[int, Tensor], None] | None = None
        self._tp_size = shard.tp_size
        custom = transport.custom if isinstance(transport, TorchTransport) else None
        self._one_shot = custom.one_shot if custom else None
        self._left_to_caller: str | None = None  # The buffer whose exchange `run` passes over.
        self._logit_stride = logit_stride(shard.widest_vocab)
        self._buffers = buffers
        self._enqueue = enqueue
        self._list: Sequence[Collective] = ()
        self._tokens = 0
        self._next = 0  # The next index in the list. It runs ahead of `done` while a graph is captured.

    def begin(self, collectives: Sequence[Collective], tokens: int) -> None:
        """Start a forward or a head that has these collectives and this many tokens, including padding."""
        self._list = collectives
        self._tokens = tokens
        self._next = 0
        self.done = 0
        self.before = None

    def finish(self) -> int:
        """Check that the forward has consumed the whole list, and return its length."""
        if self._next != len(self._list):
            raise RuntimeError(f"A declared exchange of {self._list[self._next].buffer} never took place.")
        return self._next

    @contextmanager
    def only(self, collectives: Sequence[Collective], tokens: int) -> Iterator[None]:
        """Temporarily replace the list with the one that a graph holds."""
        outer = self._list, self._tokens, self._next
        self._list = collectives
        self._tokens = tokens
        self._next = 0
        try:
            yield
        finally:
            self._list, self._tokens, self._next = outer

    def run(self, buffer: str) -> None:
        """Perform the next collective of the list, which must be of this buffer."""
        if buffer == self._left_to_caller:
            return
        collective = self._advance(buffer)
        if collective.kind in BETWEEN_STAGES:
            self._hand_over(collective)
        elif self.transport is not None:
            self._enqueue(self._counted(self._call(self.transport, collective)))

    def fuses_norm(self, x: Tensor) -> bool:
        """Whether one kernel can all-reduce this tensor, add it to the residual, and apply an RMSNorm."""
        return self._one_shot is not None and self._one_shot.takes(x)

    @contextmanager
    def leaving(self, buffer: str) -> Iterator[None]:
        """Within the block, `run` passes over this buffer's all-reduce. The caller must run it afterwards."""
        self._left_to_caller = buffer
        try:
            yield
        finally:
            self._left_to_caller = None

    def run_with_norm(self, buffer: str, norm: InputNorm, out: Tensor) -> None:
        """Perform the next collective, an all-reduce of the norm's update, and write the norm to `out`.

        A peer may meet it with a plain `run`, as one does that drains.
        """
        assert self._one_shot is not None
        self._advance(buffer)
        self._enqueue(self._counted(partial(self._one_shot.all_reduce_and_norm, norm, out)))

    def replay(self, graph: Callable[[], None]) -> None:
        """Run a graph that holds all the collectives of the list."""
        graph()
        self._next = len(self._list)
        self.done = self._next

    def drain(self) -> None:
        """After a failure, run the remaining collectives, since the other ranks wait in them.

        The values that they carry no longer matter.
        """
        self.before = None
        self._next = self.done
        for collective in self._list[self.done :]:
            self.run(collective.buffer)

    def logit_exchange(self, rows: int) -> tuple[Tensor, Tensor]:
        """The buffers of the logits' all-gather: this rank's [rows, stride], and [ranks, rows, stride]."""
        size = rows * self._logit_stride
        mine = self._buffers["logits"].view(-1)[:size].view(rows, -1)
        gathered = self._buffers["spare_logits"][: self._tp_size * size].view(self._tp_size, rows, -1)
        return mine, gathered

    def candidate_exchange(self, rows: int) -> tuple[Tensor, Tensor]:
        """The input and output buffers for the all-gather of each rank's sampled candidates.

        They are viewed as int32, which no transport converts.
        """
        mine = self._buffers["candidates"][:rows].view(-1)
        gathered = self._buffers["all_candidates"][: self._tp_size * rows].view(self._tp_size, -1)
        return mine.view(torch.int32), gathered.view(torch.int32)

    def _advance(self, buffer: str) -> Collective:
        """Take the next collective of the list, which must be of this buffer."""
        collective = self._list[self._next]
        if collective.buffer != buffer:
            raise RuntimeError(f"A block exchanges {buffer} where it declared {collective.buffer}.")
        if self.before:
            self.before(self._next, self._tensor(collective))
        self._next += 1
        return collective

    def _hand_over(self, collective: Collective) -> None:
        """Send hidden states to the next pipeline stage, or receive them from the previous one.

        This is never captured, so two stages need not agree on their graphs or their padding.
        """
        assert self.links is not None and collective.rows is not None
        self.entered += 1
        if collective.kind is Exchange.SEND:
            self.links.send(self._tensor(collective))
        else:
            self.links.receive(self._tensor(collective))
        self.done = self._next
        if collective.kind is Exchange.RECEIVE and collective.rows < self._tokens:
            # Stale padding would go through the layers at every step, until it overflowed.
            self._buffers[collective.buffer][collective.rows : self._tokens].zero_()

    def _tensor(self, collective: Collective) -> Tensor:
        return self._buffers[collective.buffer][: collective.rows or self._tokens]

    def _call(self, transport: Transport, collective: Collective) -> Call:
        match collective.kind:
            case Exchange.ALL_REDUCE:
                return transport.all_reduce(self._tensor(collective))
            case Exchange.BROADCAST:
                return transport.broadcast(self._tensor(collective))
            case Exchange.ALL_GATHER:
                exchange = self.logit_exchange if collective.buffer == "logits" else self.candidate_exchange
                return transport.all_gather(*exchange(collective.rows or self._tokens))
        raise ValueError(f"{collective.kind} is not within a stage.")

    def _counted(self, call: Call) -> Callable[[], None]:
        def counted() -> None:
            self.entered += 1
            call()
            self.done += 1

        return counted
