"""The three stores of weights: published files, a converted checkpoint, and random noise.

Each returns any slice of a weight, in the format that it stores.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tp_engine.checkpoints.entry import AnyEntry, Entry
from tp_engine.checkpoints.native.manifest import read_manifest, shard_name
from tp_engine.checkpoints.native.shard_file import ShardReader
from tp_engine.checkpoints.quantized import codecs, random_weights
from tp_engine.checkpoints.quantized.codecs import Block
from tp_engine.declarations.model import ModelSpec
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import Part, Role, Weight
from tp_engine.errors import InputError
from tp_engine.quantization.formats import FORMATS, WeightFormat

PACKED_ITEMS = 2**22  # Weights to repack at a time.


class Store(ABC):
    """Random access to a model's weights.

    Row and column indices refer to the whole unsharded tensor, and a vector is a matrix with one column.
    """

    @abstractmethod
    def format(self, weight: Weight, part: Part) -> WeightFormat:
        """Return the format in which `slice` returns this part."""

    @abstractmethod
    def slice(self, weight: Weight, part: Part, columns: range, reader: Shard) -> Block:
        """Return these columns of the part's rows.

        `reader` is the shard that is asking, so that a store with several copies can pick the nearest.
        """

    def ready_made(self, weight: Weight, shard: Shard) -> dict[str, Tensor] | None:
        """Return the shard's tensors if they are stored exactly as wanted, and otherwise None."""
        return None


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor[:, None]


class PublishedStore(Store):
    """The checked tensors of a Hugging Face folder or of a GGUF model."""

    def __init__(self, path: Path, tensors: dict[str, AnyEntry]) -> None:
        self._path = path
        self._tensors = tensors

    def format(self, weight: Weight, part: Part) -> WeightFormat:
        entry = self._tensors[part.source]
        return FORMATS[entry.dtype] if isinstance(entry, Entry) else entry.format

    def slice(self, weight: Weight, part: Part, columns: range, reader: Shard) -> Block:
        entry = self._tensors[part.source]
        if isinstance(entry, Entry):
            matrix = _as_matrix(entry.load())
            return (matrix[part.rows.start : part.rows.stop, columns.start : columns.stop],)
        step = max(1, PACKED_ITEMS // len(columns))
        pieces = [entry.read(part.rows[top : top + step], columns) for top in range(0, len(part.rows), step)]
        block = codecs.join_rows(pieces, entry.format)
        if not codecs.has_finite_scales(block, entry.format):
            raise InputError(
                f"{entry.name} in {self._path} has a scale that is NaN or infinity. "
                "The file is damaged: download it again."
            )
        return block


class Holding(NamedTuple):
    """The rows of a published tensor that one rank's shard file holds."""

    rank: int
    weight: Weight
    rows: range
    top: int  # The row of the fused weight at which they begin.


class ConvertedStore(Store):
    """Reads a converted checkpoint at any tp_size. It opens only the shards that overlap a request."""

    def __init__(self, spec: ModelSpec) -> None:
        self._folder = spec.path
        self._manifest = read_manifest(spec.path)
        if self._manifest.conversion_id != spec.conversion_id:
            raise InputError(
                f"{spec.path} is not the conversion that this job started with. Start the job again, "
                "and on several hosts copy one conversion to all of them."
            )
        self._ranks = range(self._manifest.tp_size)
        self._absent = {rank for rank in self._ranks if not (spec.path / shard_name(rank)).exists()}
        self._readers: dict[int, ShardReader] = {}
        self._weights: dict[int, dict[str, Weight]] = {}  # By rank, and then by name.

    def format(self, weight: Weight, part: Part) -> WeightFormat:
        return self._holdings[part.source][0].weight.format

    def ready_made(self, weight: Weight, shard: Shard) -> dict[str, Tensor] | None:
        if shard.tp_size == len(self._ranks) and self._weights_of(shard.rank).get(weight.name) == weight:
            return self._read(weight, shard.rank)
        return None

    def slice(self, weight: Weight, part: Part, columns: range, reader: Shard) -> Block:
        nearest = reader.rank * len(self._ranks) // reader.tp_size
        holdings = sorted(
            self._holdings[part.source], key=lambda it: (it.rank in self._absent, abs(it.rank - nearest))
        )
        format = holdings[0].weight.format
        # A tensor is split along its rows or along its columns, never both.
        if len(holdings[0].rows) < part.height:
            pieces = _cover(part.rows, holdings, lambda it: it.rows)
            return codecs.join_rows([self._piece(it, rows, columns) for it, rows in pieces], format)
        pieces = _cover(columns, holdings, lambda it: it.weight.stored_columns)
        return codecs.join_columns([self._piece(it, part.rows, span) for it, span in pieces], format)

    @cached_property
    def _holdings(self) -> dict[str, list[Holding]]:
        """The shards that hold each tensor, by the tensor's published name."""
        holdings: dict[str, list[Holding]] = {}
        for rank in self._ranks:
            for weight in self._weights_of(rank).values():
                top = 0
                for part in weight.parts:
                    holdings.setdefault(part.source, []).append(Holding(rank, weight, part.rows, top))
                    top += len(part.rows)
        return holdings

    def _weights_of(self, rank: int) -> dict[str, Weight]:
        if rank not in self._weights:
            shard = Shard(self._manifest.arch, self._manifest.precision, len(self._ranks), rank)
            self._weights[rank] = {weight.name: weight for weight in shard.stored_weights()}
        return self._weights[rank]

    def _piece(self, holding: Holding, rows: range, columns: range) -> Block:
        """A slice that lies within one stored shard."""
        weight = holding.weight
        top = holding.top + rows.start - holding.rows.start
        left = weight.stored_columns.start
        block = tuple(map(_as_matrix, self._read(weight, holding.rank).values()))
        block = codecs.cut_rows(block, weight.format, slice(top, top + len(rows)))
        return codecs.cut_columns(block, weight.format, columns.start - left, columns.stop - left)

    def _read(self, weight: Weight, rank: int) -> dict[str, Tensor]:
        if rank not in self._readers:
            self._readers[rank] = ShardReader(self._folder, rank, self._manifest)
        return {name: self._readers[rank].read(name, *kind) for name, kind in weight.tensors().items()}


def _cover(
    wanted: range, holdings: list[Holding], span_of: Callable[[Holding], range]
) -> Iterator[tuple[Holding, range]]:
    """Cut `wanted` into pieces, each from the first holding that has its start."""
    start = wanted.start
    while start < wanted.stop:
        holding = next(it for it in holdings if start in span_of(it))
        stop = min(span_of(holding).stop, wanted.stop)
        yield holding, range(start, stop)
        start = stop


class RandomStore(Store):
    """Seeded noise, which is the same at any tp_size."""

    def format(self, weight: Weight, part: Part) -> WeightFormat:
        return weight.format

    def slice(self, weight: Weight, part: Part, columns: range, reader: Shard) -> Block:
        if weight.columns is None:
            neutral = 0.0 if weight.role is Role.BIAS else 1.0 - weight.offset
            return (torch.full((len(part.rows), 1), neutral, dtype=torch.float32),)
        whole = random_weights.random_matrix(part.source, (part.height, weight.columns.width), weight.format)
        rows = codecs.cut_rows(whole, weight.format, slice(part.rows.start, part.rows.stop))
        return codecs.cut_columns(rows, weight.format, columns.start, columns.stop)
