"""The front's end of a weight transfer: it checks what a trainer announces, and runs the receiver process."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from tp_engine.errors import EngineError, InputError
from tp_engine.processes import Helper

RECEIVER = "tp_engine.frontend.admin.receiver"
# The longest wait for a trainer to join, or to send its next tensor. It is vLLM's time for the rendezvous.
PATIENCE_SECONDS = 300
ALIGNMENT = 16  # Of each tensor in a packed transfer, in bytes.
Positive = Annotated[int, Meta(ge=1)]
T = TypeVar("T")


class InitInfo(Struct, forbid_unknown_fields=True):
    """Where the trainer waits. The fields are vLLM's, with `backend` in addition."""

    master_address: str
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: Positive  # The receiver's rank. The trainer is rank 0.
    world_size: Positive
    backend: Literal["nccl", "gloo"] | None = None  # By default, NCCL if the engine runs on GPUs.
    packed: bool = False  # Whether the tensors lie end to end, and are sent in chunks.
    packed_buffer_size_bytes: Annotated[int, Meta(ge=ALIGNMENT, le=2**33)] = 2**30
    packed_num_buffers: int = 2  # It matters only to the sender.


class UpdateInfo(Struct, forbid_unknown_fields=True):
    """The tensors that the trainer is about to broadcast, in order."""

    names: list[str]
    dtype_names: list[Literal["float32", "float16", "bfloat16", "int64", "int32", "uint8", "bool"]]
    shapes: list[list[Positive]]


class Receive(Struct):
    """Asks the receiver to write the announced tensors to files whose names begin with `stem`."""

    tensors: UpdateInfo
    stem: str


class Report(Struct):
    """A line from the receiver. One that is not `is_done` only shows that tensors are arriving."""

    is_done: bool = True
    files: list[str] = []
    error: str | None = None
    is_bad_input: bool = False


def checked(name: str, value: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"{name} is not valid: {error!s:.300}.") from error


class Trainer:
    """A trainer that has joined. One process receives its tensors for all the ranks and replicas.

    That keeps torch out of the front, and a lost rank out of the trainer's process group.
    """

    def __init__(self) -> None:
        self._receiver = Helper(RECEIVER)
        self._receiver.socket.settimeout(PATIENCE_SECONDS + 60)
        self._reports = self._receiver.socket.makefile("rb")

    def join(self, info: InitInfo) -> None:
        self._ask(info)

    def receive(self, info: UpdateInfo, stem: Path, max_elements: int) -> list[Path]:
        if not len(info.names) == len(info.dtype_names) == len(info.shapes):
            raise InputError("names, dtype_names and shapes must be equally long.")
        if sum(map(math.prod, info.shapes)) > max_elements:
            raise InputError("The shapes in update_info are far larger than the whole model.")
        return list(map(Path, self._ask(Receive(info, str(stem))).files))

    def close(self) -> None:
        """Leave the group. Any thread may call it, and a call that is waiting then fails."""
        self._receiver.close()

    def _ask(self, message: InitInfo | Receive) -> Report:
        try:
            self._receiver.socket.sendall(msgspec.json.encode(message) + b"\n")
            for line in self._reports:
                report = msgspec.json.decode(line, type=Report)
                if report.error:
                    raise (InputError if report.is_bad_input else EngineError)(report.error)
                if report.is_done:
                    return report
        except OSError as error:
            raise EngineError(f"The transfer from the trainer failed: {error}.") from error
        raise EngineError("The process that receives the trainer's weights has ended.")
