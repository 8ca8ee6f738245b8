"""A step's collectives, sends and receives, over MPI and over torch.distributed.

Each method returns a call that performs the collective, so a replay pays for the set-up only once.
"""

import os
import socket
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, Protocol, Self

import numpy as np
import torch
import torch.distributed as dist
from mpi4py import MPI
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from tp_engine.declarations.buffers import REDUCE_PIECE
from tp_engine.distributed.control import Control
from tp_engine.distributed.custom_all_reduce import CustomAllReduce

Call = Callable[[], object]
LOOPBACK = "127.0.0.1"
TENSOR_TAG = 2  # The control plane has the same communicator, and the tags below this.
# torch 2.11 has only the older name, and newer releases warn of it.
_all_gather_flat = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class Transport(Protocol):
    """The interface of a communication back end, for contiguous tensors.

    Every rank must make the same calls in the same order.
    """

    capturable: bool  # Whether a graph can record the calls.

    def all_reduce(self, x: Tensor) -> Call:
        """Replace x with the sum of every rank's."""

    def all_gather(self, x: Tensor, out: Tensor) -> Call:
        """Fill out, [ranks, *x.shape], with every rank's x."""

    def broadcast(self, x: Tensor) -> Call:
        """Replace x with the leader's."""

    def send(self, x: Tensor, peer: int) -> Call:
        """Send x to one peer. The call may block until the peer receives it."""

    def receive(self, x: Tensor, peer: int) -> Call:
        """Replace x with what the peer sends."""

    def split(self, size: int) -> Self:
        """A transport for this rank's group of `size` consecutive ranks.

        Every rank must call this at once.
        """

    def close(self) -> None: ...


class MpiTransport:
    """MPI, for tensors on the host. Sums are in rank order, so they do not depend on the tensor's size."""

    capturable = True

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm = comm
        self._gathered = np.empty(comm.size * REDUCE_PIECE * torch.float32.itemsize, np.uint8)

    def all_reduce(self, x: Tensor) -> Call:
        values = x.view(-1).numpy()
        if self.comm.size == 2 and x.dtype == torch.float32:  # a + b is the same in either order.
            return partial(self.comm.Allreduce, MPI.IN_PLACE, [values, MPI.FLOAT])
        return partial(self._add_in_rank_order, values)

    def all_gather(self, x: Tensor, out: Tensor) -> Call:
        return partial(self.comm.Allgather, x.numpy(), out.numpy())

    def broadcast(self, x: Tensor) -> Call:
        return partial(self.comm.Bcast, x.numpy())

    def send(self, x: Tensor, peer: int) -> Call:
        return partial(self.comm.Send, [x.numpy(), MPI.BYTE], peer, TENSOR_TAG)

    def receive(self, x: Tensor, peer: int) -> Call:
        return partial(self.comm.Recv, [x.numpy(), MPI.BYTE], peer, TENSOR_TAG)

    def split(self, size: int) -> Self:
        return type(self)(MPI.Intracomm(self.comm.Split(self.comm.rank // size)))

    def close(self) -> None:
        """Do nothing, because the control plane owns the communicator."""

    def _add_in_rank_order(self, values: NDArray[Any]) -> None:
        for start in range(0, len(values), REDUCE_PIECE):
            piece = values[start : start + REDUCE_PIECE]
            gathered = self._gathered[: self.comm.size * piece.nbytes]
            self.comm.Allgather(piece.view(np.uint8), gathered)
            first, *others = gathered.view(values.dtype).reshape(self.comm.size, -1)
            piece[:] = first
            with np.errstate(all="ignore"):  # The sampler reports what is not finite.
                for other in others:
                    piece += other


class StagedTransport(MpiTransport):
    """MPI for GPU tensors, which are staged through host memory. It suits ranks that share a GPU."""

    capturable = False

    def all_reduce(self, x: Tensor) -> Call:
        return partial(self._staged, super().all_reduce, x)

    def all_gather(self, x: Tensor, out: Tensor) -> Call:
        return partial(self._staged, super().all_gather, x, out)

    def broadcast(self, x: Tensor) -> Call:
        return partial(self._staged, super().broadcast, x)

    def send(self, x: Tensor, peer: int) -> Call:
        return partial(self._staged, partial(super().send, peer=peer), x)

    def receive(self, x: Tensor, peer: int) -> Call:
        return partial(self._staged, partial(super().receive, peer=peer), x)

    @staticmethod
    def _staged(collective: Callable[..., Call], *tensors: Tensor) -> None:
        """Run a collective on host copies of the tensors, and copy the result back into the last one."""
        on_host = []
        for tensor in tensors:
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype  # NumPy has no bfloat16.
            on_host.append(tensor.to("cpu", dtype, copy=True))
        collective(*on_host)()
        tensors[-1].copy_(on_host[-1])


class TorchTransport:
    """torch.distributed: NCCL on GPUs, and gloo on CPUs, which is slow and serves to test this class.

    A pipeline's rank has two communicators, which NCCL allows only if their kernels run in one order on all
    ranks. They do: each call is ordered on the current stream, and a step goes down the stages in turn.
    """

    capturable = True

    def __init__(self, comm: MPI.Intracomm, device: torch.device, gpus_are_shared: bool = False) -> None:
        on_one_host = len(set(comm.allgather(socket.gethostname()))) == 1
        if on_one_host:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        if gpus_are_shared:
            # NCCL refuses two ranks on one GPU of one host. As hosts of their own, they talk over sockets.
            os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-rank-{comm.rank}"
        # With a `device_id`, torch warns that sends and receives run one after another. That is intended.
        os.environ.setdefault("TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING", "0")
        self.group: dist.ProcessGroup | None = None  # The world.
        self.custom: CustomAllReduce | None = None
        on_gpu = device.type == "cuda"
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=_rendezvous(comm, on_one_host),
            rank=comm.rank,
            world_size=comm.size,
            device_id=device if on_gpu else None,
        )

    def try_one_shot(
        self, control: Control, device: torch.device, dtype: torch.dtype, hidden_size: int
    ) -> str:
        """Turn on the one-shot all-reduce, and torch's for larger tensors, where they work on every rank.

        They are tried on activations of this `dtype` and `hidden_size`. Return a line for the log.
        """
        custom = CustomAllReduce(device, self.group)
        line = custom.choose(control, self.all_reduce, dtype, hidden_size)
        self.custom = custom
        return line

    def all_reduce(self, x: Tensor) -> Call:
        if self.custom is not None and (call := self.custom.all_reduce(x)):
            return call
        return partial(dist.all_reduce, x, group=self.group)

    def all_gather(self, x: Tensor, out: Tensor) -> Call:
        return partial(_all_gather_flat, out.view(-1), x.view(-1), group=self.group)

    def broadcast(self, x: Tensor) -> Call:
        return partial(dist.broadcast, x, group=self.group, group_src=0)

    def send(self, x: Tensor, peer: int) -> Call:
        return partial(dist.send, x, group=self.group, group_dst=peer)

    def receive(self, x: Tensor, peer: int) -> Call:
        return partial(dist.recv, x, group=self.group, group_src=peer)

    def split(self, size: int) -> Self:
        part = copy(self)
        part.group, _ = dist.new_subgroups(size, self.group)
        return part

    def close(self) -> None:
        dist.destroy_process_group(self.group)


def _rendezvous(comm: MPI.Intracomm, on_one_host: bool) -> TCPStore:
    """Create torch's store.

    The leader binds a port that the system picks, so two jobs cannot race for one.
    """
    if comm.rank != 0:
        host, port = comm.bcast(None)
        return TCPStore(host, port, comm.size, is_master=False)
    listener = socket.create_server((LOOPBACK if on_one_host else "", 0))
    host = LOOPBACK if on_one_host else socket.gethostname()
    port = listener.getsockname()[1]
    comm.bcast((host, port))
    return TCPStore(host, port, comm.size, is_master=True, master_listen_fd=listener.detach())
