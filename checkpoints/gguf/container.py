"""Reads a GGUF model's header and memory-maps its tensors, using the gguf package."""

import struct
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

import gguf
from gguf import GGUFValueType
from tp_engine.checkpoints.gguf.files import MAGIC, split_paths
from tp_engine.errors import InputError

PREAMBLE = struct.Struct("<4sIQQ")  # The magic, the version, and the counts of tensors and of keys.
ARRAY_HEADER = struct.Struct("<IQ")  # The type of the items, and their count.
LENGTH = struct.Struct("<Q")
MAX_TENSORS = 100_000
MAX_KEYS = 10_000
MAX_ITEMS = 2**22
MAX_DIMENSIONS = 4


class Strings(Sequence[str]):
    """An array of strings, each decoded only when it is asked for. A vocabulary has 100,000 or more."""

    def __init__(self, buffer: memoryview, start: int, count: int) -> None:
        self._buffer = buffer
        self._starts = [start]  # The offset of each string's length, and then of the array's end.
        for _ in range(count):
            start += LENGTH.size + LENGTH.unpack_from(buffer, start)[0]
            self._starts.append(start)

    @property
    def raw(self) -> memoryview:
        return self._buffer[self._starts[0] : self._starts[-1]]

    @property
    def end(self) -> int:
        return self._starts[-1]

    def indices_of(self, wanted: Iterable[str]) -> dict[str, int]:
        """Return the index of each of these strings that is in the array, without decoding the others."""
        raw = bytes(self.raw)
        indices = {}
        for text in wanted:
            stored = LENGTH.pack(len(text.encode())) + text.encode()
            place = raw.find(stored)
            index = bisect_left(self._starts, self._starts[0] + place)
            if place >= 0 and self._starts[index] == self._starts[0] + place:
                indices[text] = index
        return indices

    def __len__(self) -> int:
        return len(self._starts) - 1

    @overload
    def __getitem__(self, index: int) -> str: ...

    @overload
    def __getitem__(self, index: slice) -> list[str]: ...

    def __getitem__(self, index: int | slice) -> str | list[str]:
        numbers = range(len(self))[index]
        return list(map(self._decode, numbers)) if isinstance(numbers, range) else self._decode(numbers)

    def __iter__(self) -> Iterator[str]:
        return map(self._decode, range(len(self)))

    def _decode(self, index: int) -> str:
        text = self._buffer[self._starts[index] + LENGTH.size : self._starts[index + 1]]
        return str(text, "utf-8", errors="replace")


class StoredTensor(NamedTuple):
    """A tensor's bytes in the mapped file."""

    shape: tuple[int, ...]  # Outermost first, as in torch.
    type: gguf.GGMLQuantizationType
    data: NDArray[np.uint8]  # [all but the last dimension, bytes in a row]


@dataclass(frozen=True)
class GgufModel:
    """One file, or all the files of a split model."""

    path: Path
    metadata: dict[str, Any]  # Numbers, strings, numpy arrays and `Strings`.
    tensors: dict[str, StoredTensor]


class _Reader(gguf.GGUFReader):
    """A GGUFReader that reads arrays lazily and checks their bounds.

    The package's own reader takes seconds over a vocabulary, and trusts any count in the file.
    """

    def __init__(self, path: Path) -> None:
        self.arrays: dict[int, Any] = {}  # By their offset in the file.
        super().__init__(path)

    def _get(self, offset: int, dtype: Any, count: Any = 1, override_order: Any = None) -> NDArray[Any]:
        self._check_end(int(offset) + np.dtype(dtype).itemsize * int(count))
        return np.frombuffer(self._buffer, dtype, int(count), int(offset))

    @cached_property
    def _buffer(self) -> memoryview:
        return self.data.data

    def _check_end(self, end: int) -> None:
        if not 0 <= end <= len(self.data):
            raise ValueError(f"it refers to byte {end:,}, and has {len(self.data):,}")

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item_type, count = ARRAY_HEADER.unpack_from(self._buffer, orig_offs)
        start = orig_offs + ARRAY_HEADER.size
        if count > MAX_ITEMS:
            raise ValueError(f"an array has {count:,} items")
        if item_type == GGUFValueType.STRING:
            self.arrays[orig_offs] = Strings(self._buffer, start, count)
            end = self.arrays[orig_offs].end
        elif item_type in self.gguf_scalar_to_np:
            self.arrays[orig_offs] = self._get(start, self.gguf_scalar_to_np[item_type], count)
            end = start + self.arrays[orig_offs].nbytes
        else:
            raise ValueError(f"an array has items of type {item_type}")
        self._check_end(end)
        return end - orig_offs, [np.array([orig_offs])], [0], [GGUFValueType.ARRAY]

    def metadata(self) -> dict[str, Any]:
        return {
            key: self.arrays[int(field.parts[-1][0])]
            if field.types == [GGUFValueType.ARRAY]
            else field.contents()
            for key, field in self.fields.items()
        }

    def stored_tensors(self) -> Iterator[tuple[str, StoredTensor]]:
        expected_offset = int(self.data_offset)
        for tensor in self.tensors:
            shape = tuple(tensor.shape.tolist()[::-1])
            if not 1 <= len(shape) <= MAX_DIMENSIONS or 0 in shape or not tensor.n_bytes:
                raise ValueError(f"{tensor.name:.80} has the shape {shape!s:.80}")
            if tensor.data_offset != expected_offset:
                raise ValueError(f"{tensor.name:.80} does not follow the tensor before it")
            expected_offset += tensor.n_bytes + -tensor.n_bytes % int(self.alignment)
            yield tensor.name, StoredTensor(shape, tensor.tensor_type, tensor.data.view(np.uint8))


def open_gguf(path: Path) -> GgufModel:
    """Open a GGUF model, given the path of any one of its files."""
    paths = split_paths(path)
    files = [_read_file(each) for each in paths]
    for number, file in enumerate(files):
        count = file.metadata.get("split.count")
        is_split = isinstance(count, int) and count > 0
        place = [file.metadata.get("split.no"), count] if is_split else [0, 1]
        if str(place) != str([number, len(paths)]):
            raise InputError(
                f"The name of {file.path} disagrees with its split.no and split.count, {place!s:.40}. "
                "The files of a split model must keep their endings, such as -00001-of-00003.gguf."
            )
    tensors = {name: tensor for file in files for name, tensor in file.tensors.items()}
    return GgufModel(paths[0], files[0].metadata, tensors)


def _read_file(path: Path) -> GgufModel:
    try:
        _check_preamble(path)
        with np.errstate(all="raise"):
            reader = _Reader(path)
        return GgufModel(path, reader.metadata(), dict(reader.stored_tensors()))
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing. Download all the files of a split model.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except InputError:
        raise
    except (ArithmeticError, LookupError, TypeError, ValueError, struct.error) as error:
        raise InputError(f"{path} is truncated or damaged ({error!s:.160}). Download it again.") from error


def _check_preamble(path: Path) -> None:
    with path.open("rb") as file:
        magic, version, tensors, keys = PREAMBLE.unpack(file.read(PREAMBLE.size))
    if magic != MAGIC:
        raise InputError(f"{path} is not a GGUF file: it begins with {magic!r}. Download it again.")
    if version not in (2, 3):
        raise InputError(f"{path} has GGUF version {version}. Versions 2 and 3 are read, if little-endian.")
    if tensors > MAX_TENSORS or keys > MAX_KEYS:
        raise ValueError(f"it claims {tensors:,} tensors and {keys:,} keys")
