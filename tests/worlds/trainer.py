"""A trainer's side of a weight transfer over Gloo."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

from tests.worlds.processes import PATIENCE


class Trainer:
    """`call(name, body)` stands for a method of the engine, or for a route."""

    def __init__(self, call, chunk_bytes=None):
        self.call = call
        self.chunk_bytes = chunk_bytes
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        info = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 2}
        if chunk_bytes:
            info |= {"packed": True, "packed_buffer_size_bytes": chunk_bytes}
        timeout = timedelta(seconds=PATIENCE)
        with ThreadPoolExecutor(1) as pool, mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
            joined = pool.submit(call, "init_weight_transfer_engine", {"init_info": info})
            self.store = dist.TCPStore(
                "127.0.0.1", port, 2, True, timeout, master_listen_fd=listener.detach()
            )
            self.group = dist.ProcessGroupGloo(self.store, 0, 2, timeout)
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
