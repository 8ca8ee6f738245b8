"""A trainer's side of a weight transfer over Gloo."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

from tests.worlds.processes import PATIENCE


def reserve_port():
    return socket.create_server(("127.0.0.1", 0))


def open_group(listener):
    """Be rank 0 of two, at the listener's port, and wait for the engine to join."""
    timeout = timedelta(seconds=PATIENCE)
    store = dist.TCPStore(*listener.getsockname(), 2, True, timeout, master_listen_fd=listener.detach())
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        return dist.ProcessGroupGloo(store, 0, 2, timeout)


class Trainer:
    """`call(name, body)` stands for a method of the engine, or for a route."""

    def __init__(self, call, chunk_bytes=None):
        self.call = call
        self.chunk_bytes = chunk_bytes
        listener = reserve_port()
        port = listener.getsockname()[1]
        info = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 2}
        if chunk_bytes:
            info |= {"packed": True, "packed_buffer_size_bytes": chunk_bytes}
        with ThreadPoolExecutor(1) as pool:
            joined = pool.submit(call, "init_weight_transfer_engine", {"init_info": info})
            self.group = open_group(listener)
            joined.result()

    def send(self, tensors):
        info = {
            "names": list(tensors),
            "dtype_names": [str(it.dtype).removeprefix("torch.") for it in tensors.values()],
            "shapes": [list(it.shape) for it in tensors.values()],
        }
        pieces = [it.detach().contiguous() for it in tensors.values()]
        if self.chunk_bytes:  # A model's tensors need no padding.
            pieces = torch.cat([it.flatten().view(torch.uint8) for it in pieces]).split(self.chunk_bytes)
        with ThreadPoolExecutor(1) as pool:
            received = pool.submit(self.call, "update_weights", {"update_info": info})
            for piece in pieces:
                self.group.broadcast(piece, 0).wait()
            received.result()
