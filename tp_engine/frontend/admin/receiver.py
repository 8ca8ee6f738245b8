"""The process that joins a trainer's process group, and writes what it broadcasts to safetensors files."""

import ipaddress
import math
import os
import pickletools
import socket
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import msgspec
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch._C._distributed_c10d import ProcessGroupGloo, Store, TCPStore
from torch.cuda import nccl

from tp_engine.errors import InputError
from tp_engine.frontend.admin.trainer import ALIGNMENT, PATIENCE_SECONDS, InitInfo, Receive, Report
from tp_engine.processes import become_expendable

FILE_BYTES = 2**30  # A file is written once this much has arrived, which bounds the memory.
TIMEOUT = timedelta(seconds=PATIENCE_SECONDS)
NCCL_ID_KEY = "broadcast_from/0/0"  # Where vLLM's trainer puts its first message.
NCCL_ID_BYTES = 128
ReceiveBytes = Callable[[int], Tensor]  # Takes part in one broadcast of so many bytes, and returns them.


def join_gloo(store: Store, info: InitInfo) -> ReceiveBytes:
    if ipaddress.ip_address(socket.getaddrinfo(info.master_address, None)[0][4][0]).is_loopback:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # Gloo listens, and need not do so on the network.
    group: Any = ProcessGroupGloo(store, info.rank_offset, info.world_size, TIMEOUT)

    def receive(size: int) -> Tensor:
        data = torch.empty(size, dtype=torch.uint8)
        group.broadcast(data, 0).wait()
        return data

    return receive


def join_nccl(store: Store, info: InitInfo) -> ReceiveBytes:
    """Join as a worker of vLLM does: by NCCL's unique id, and with one all-reduce."""
    comms = [nccl.init_rank(info.world_size, nccl_id_in(store.get(NCCL_ID_KEY)), info.rank_offset)]
    nccl.all_reduce([torch.zeros(1, device="cuda")], comms=comms)
    torch.cuda.synchronize()

    def receive(size: int) -> Tensor:
        data = torch.empty(size, dtype=torch.uint8, device="cuda")
        nccl.broadcast([data], comms=comms)
        return data.cpu()

    return receive


def nccl_id_in(pickled: bytes) -> bytes:
    """Find NCCL's unique id among the literals of the pickle from vLLM's trainer, without loading it."""
    for _, literal, _ in pickletools.genops(pickled):
        if isinstance(literal, bytes) and len(literal) == NCCL_ID_BYTES:
            return literal
    raise InputError("The trainer's first message holds no NCCL unique id.")


def unpacked(sizes: list[int], chunk_bytes: int, receive: ReceiveBytes) -> Iterator[Tensor]:
    """Yield each tensor's bytes from vLLM's packed transfer.

    The tensors lie end to end, each aligned, and that stream is cut into chunks. A chunk is sent without any
    padding at its end.
    """
    capacity = chunk_bytes - chunk_bytes % ALIGNMENT
    pieces: list[list[tuple[int, slice]]] = []  # For each tensor: its chunks, and its place in each.
    start = 0
    for size in sizes:
        end = start + size
        chunks = range(start // capacity, (end - 1) // capacity + 1)
        pieces.append(
            [(it, slice(max(start - it * capacity, 0), min(end - it * capacity, capacity))) for it in chunks]
        )
        start = end + -end % ALIGNMENT
    lengths = {chunk: place.stop for own in pieces for chunk, place in own}
    current, data = -1, torch.empty(0)
    for own in pieces:
        parts = []
        for chunk, place in own:
            if chunk != current:
                current, data = chunk, receive(lengths[chunk])
            parts.append(data[place])
        yield torch.cat(parts)


def store_tensors(order: Receive, info: InitInfo, receive: ReceiveBytes) -> Iterator[Report]:
    """Receive all the announced tensors, even after a bad one, so that the trainer is not left waiting."""
    names, dtype_names, shapes = msgspec.structs.astuple(order.tensors)
    dtypes = [getattr(torch, name) for name in dtype_names]
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True)]
    arriving = unpacked(sizes, info.packed_buffer_size_bytes, receive) if info.packed else map(receive, sizes)
    done = Report(is_bad_input=True)
    unwritten: dict[str, Tensor] = {}
    unwritten_bytes = 0
    for count, (name, dtype, shape, data) in enumerate(zip(names, dtypes, shapes, arriving, strict=True), 1):
        tensor = unwritten[name] = data.view(dtype).view(shape)
        if tensor.is_floating_point() and not all(it.isfinite() for it in torch.aminmax(tensor)):
            done.error = f"{name:.200} in the update holds NaN or infinity."
        unwritten_bytes += len(data)
        if unwritten_bytes >= FILE_BYTES or count == len(names):
            done.files.append(f"{order.stem}-{count}.safetensors")
            save_file(unwritten, done.files[-1])
            unwritten, unwritten_bytes = {}, 0
        yield Report(is_done=False)
    yield done


def main() -> None:
    """Join the group that the first line names, and then receive the tensors that each line announces."""
    connection = become_expendable(niceness=0)
    torch.set_num_threads(1)

    def send(report: Report) -> None:
        connection.sendall(msgspec.json.encode(report) + b"\n")

    lines = connection.makefile("rb")
    try:
        info = msgspec.json.decode(lines.readline(), type=InitInfo)
        store = TCPStore(info.master_address, info.master_port, info.world_size, False, TIMEOUT)
        receive = (join_nccl if info.backend == "nccl" else join_gloo)(store, info)
        send(Report())
        for line in lines:
            for report in store_tensors(msgspec.json.decode(line, type=Receive), info, receive):
                send(report)
    except Exception as error:
        send(Report(error=f"The transfer from the trainer failed: {error!s:.500}"))
    os._exit(0)
