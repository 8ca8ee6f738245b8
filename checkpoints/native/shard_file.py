"""Writes one rank's safetensors file a tensor at a time, and verifies it as it is read."""

import json
import math
import zlib
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tp_engine.checkpoints.native.manifest import Manifest, shard_name
from tp_engine.declarations.shard import Shard
from tp_engine.quantization.formats import ITEM_BYTES

TYPE_CODES = {
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "int32": "I32",
    "int8": "I8",
    "uint8": "U8",
    "fp8": "F8_E4M3",
}
ALIGNMENT = 64
PAGE = 4096


def _bytes(tensor: Tensor) -> NDArray[np.uint8]:
    return tensor.view(-1).view(torch.uint8).numpy()


def checksum(tensor: Tensor) -> int:
    """The CRC-32 of each page's sum of 64-bit words, and of the bytes left over.

    It runs at the speed of memory, and changes if a bit flips or a page is lost or out of place.
    """
    data = _bytes(tensor)
    whole = len(data) // PAGE * PAGE
    sums = data[:whole].view(np.uint64).reshape(-1, PAGE // 8).sum(axis=1)
    return zlib.crc32(data[whole:].data, zlib.crc32(sums.data))


def _identity(conversion_id: str, rank: int) -> dict[str, str]:
    return {"conversion_id": conversion_id, "rank": str(rank)}


class ShardWriter:
    """Writes one shard file. It fixes the layout first, so tensors can come in any order from any thread."""

    def __init__(self, folder: Path, shard: Shard, conversion_id: str) -> None:
        self._path = folder / shard_name(shard.rank)
        tensors = {name: kind for weight in shard.stored_weights() for name, kind in weight.tensors().items()}
        sizes = {name: math.prod(shape) * ITEM_BYTES[dtype] for name, (shape, dtype) in tensors.items()}
        self.checksums = dict.fromkeys(tensors, 0)
        self.data_size = 0
        self._offsets: dict[str, int] = {}

        header: dict[str, object] = {"__metadata__": _identity(conversion_id, shard.rank)}
        # The format allows no gaps, so tensors with round sizes go first to keep the rest aligned.
        for name in sorted(sizes, key=lambda name: -math.gcd(sizes[name], ALIGNMENT)):
            shape, dtype = tensors[name]
            self._offsets[name] = self.data_size
            self.data_size += sizes[name]
            span = self._offsets[name], self.data_size
            header[name] = {"dtype": TYPE_CODES[dtype], "shape": shape, "data_offsets": span}
        text = json.dumps(header).encode()
        text += b" " * (-(8 + len(text)) % ALIGNMENT)
        self._start = self._path.write_bytes(len(text).to_bytes(8, "little") + text)

    def write(self, tensors: dict[str, Tensor]) -> int:
        """Write tensors at their offsets, record their checksums, and return the number of bytes written."""
        with self._path.open("r+b") as file:
            for name, tensor in tensors.items():
                self.checksums[name] = checksum(tensor)
                file.seek(self._start + self._offsets[name])
                file.write(_bytes(tensor).data)
        return sum(tensor.nbytes for tensor in tensors.values())


class ShardReader:
    """Reads one shard file, and checks each tensor against the manifest and its checksum first."""

    def __init__(self, folder: Path, rank: int, manifest: Manifest) -> None:
        self._path = folder / shard_name(rank)
        self._manifest = manifest
        self._checksums = manifest.checksums[rank]
        self._checked: set[str] = set()
        manifest.check_size(self._path)
        try:
            self._file = safe_open(self._path, "pt")
        except (OSError, SafetensorError) as error:
            raise manifest.damaged(self._path, f"is unreadable ({error})") from error
        if self._file.metadata() != _identity(manifest.conversion_id, rank):
            raise manifest.damaged(self._path, "belongs to another conversion or another rank")

    def read(self, name: str, shape: tuple[int, ...], dtype: str) -> Tensor:
        """Return a verified tensor, as a view of the memory-mapped file."""
        try:
            entry = self._file.get_slice(name)
            tensor: Tensor = self._file.get_tensor(name)
        except SafetensorError as error:
            raise self._manifest.damaged(self._path, f"lacks {name}") from error
        if (tuple(entry.get_shape()), entry.get_dtype()) != (shape, TYPE_CODES[dtype]):
            raise self._manifest.damaged(
                self._path, f"disagrees with the manifest on the shape or type of {name}"
            )
        if name not in self._checked and checksum(tensor) != self._checksums.get(name):
            raise self._manifest.damaged(self._path, f"is corrupted: {name} fails its checksum")
        self._checked.add(name)
        return tensor
