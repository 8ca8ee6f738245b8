"""Reads any rank's shard of any weight, casting or quantizing it as needed.

Conversion, direct loading and resharding all go through this module.
"""

import weakref
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tp_engine.checkpoints.gguf.files import is_gguf
from tp_engine.checkpoints.hf import published
from tp_engine.checkpoints.hf.adapters import adapter_tensors
from tp_engine.checkpoints.hf.drafters import checked_drafter_tensors, list_drafter_tensors
from tp_engine.checkpoints.quantized import codecs
from tp_engine.checkpoints.quantized.codecs import Block
from tp_engine.checkpoints.stores import ConvertedStore, PublishedStore, RandomStore, Store
from tp_engine.declarations.aux_drafter import SOURCE_PREFIX
from tp_engine.declarations.model import ModelSpec
from tp_engine.declarations.own_drafters import MEDUSA_PREFIX
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import Part, Role, Weight
from tp_engine.errors import InputError
from tp_engine.kernels.ops import torch_dtype

BLOCK_ITEMS = 2**21  # Weights to cast or quantize at a time.
# malloc itself reuses smaller blocks, and a larger one is too much to keep while other matrices load.
BUFFER_BYTES = range(2**20, 2**28)


class _Buffers:
    """Memory in which matrices are assembled. A buffer is used again once no tensor refers to it.

    Each layer has matrices of the same few sizes, and fresh memory costs more to fault in than to fill.
    """

    def __init__(self) -> None:
        self._free: dict[int, NDArray[np.uint8]] = {}  # By size. Several threads may read at once.

    def like(self, piece: Tensor, rows: int) -> Tensor:
        """Return an uninitialised plane with this many rows, and the columns and type of a piece of it."""
        size = rows * piece.shape[1] * piece.itemsize
        if size not in BUFFER_BYTES:
            return piece.new_empty(rows, piece.shape[1])
        buffer = self._free.pop(size, None)
        if buffer is None:
            buffer = np.empty(size, np.uint8)  # Unlike torch, NumPy asks for huge pages.
        view = buffer.reshape(rows, -1)
        weakref.finalize(view, self._free.__setitem__, size, buffer)
        return torch.from_numpy(view).view(piece.dtype)


class Source:
    """Reads a model's weights from its stores, for any rank and in any requested format."""

    def __init__(self, spec: ModelSpec, model: Store, drafter: Store) -> None:
        """`drafter` holds any Medusa heads, or an EAGLE-3 or a DFlash drafter."""
        self._spec = spec
        self._model = model
        self._drafter = drafter
        self._adapters = PublishedStore(spec.path, adapter_tensors(spec.adapters, spec.arch))
        self._buffers = _Buffers()

    def read(self, weight: Weight, shard: Shard) -> dict[str, Tensor]:
        """Return the contiguous host tensors that `weight.tensors()` lists. They may be views of a file.

        `weight` is one of `shard.stored_weights()`: experts are read one at a time.
        """
        store = self._store_of(weight)
        if ready := store.ready_made(weight, shard):
            return ready
        blocks = (block for part in weight.parts for block in self._blocks(store, weight, part, shard))
        tensors = zip(weight.tensors().items(), _assemble(weight, blocks, self._buffers), strict=True)
        return {name: tensor.view(shape) for (name, (shape, _)), tensor in tensors}

    def _store_of(self, weight: Weight) -> Store:
        if weight.role is Role.ADAPTER:
            return self._adapters
        is_drafters = weight.name.startswith(MEDUSA_PREFIX) or weight.parts[0].source.startswith(
            SOURCE_PREFIX
        )
        return self._drafter if is_drafters else self._model

    def _blocks(self, store: Store, weight: Weight, part: Part, shard: Shard) -> Iterator[Block]:
        """Yield the shard's rows of one part in chunks, in order, converted to the weight's format."""
        stored_format = store.format(weight, part)
        columns = weight.stored_columns
        if stored_format == weight.format:
            yield store.slice(weight, part, columns, shard)
            return
        if weight.format not in codecs.ENCODED_FORMATS:
            raise InputError(f"{part.source} in {self._spec.name} changed its format after the job started.")
        width = weight.columns.width if weight.columns else 1
        needed = codecs.columns_to_encode(columns, width, weight.format)
        read = stored_format.stored_columns(needed)
        step = max(1, BLOCK_ITEMS // len(needed))
        for top in range(0, len(part.rows), step):
            rows = part._replace(rows=part.rows[top : top + step])
            values = codecs.decode(store.slice(weight, rows, read, shard), stored_format)
            values = values[:, needed.start - read.start : needed.stop - read.start]
            self._check_range(values, weight, part)
            block = codecs.encode(values, weight.format)
            yield codecs.cut_columns(
                block, weight.format, columns.start - needed.start, columns.stop - needed.start
            )

    def _check_range(self, values: Tensor, weight: Weight, part: Part) -> None:
        low, high = torch.aminmax(values)
        peak = torch.maximum(-low, high)
        dtype = self._spec.precision.dtype
        subject = f"{part.source} in {self._spec.name}"
        if not peak.isfinite():
            raise InputError(f"{subject} holds NaN or infinity. The file is damaged: download it again.")
        if peak > torch.finfo(torch_dtype(dtype)).max:
            raise InputError(
                f"{subject} reaches {peak:.4g}, which overflows {dtype}. Use --dtype bfloat16 or float32."
            )
        if peak > codecs.largest_weight(weight.format):
            raise InputError(
                f"{subject} reaches {peak:.4g}, which overflows {weight.format.name}'s scales. "
                "Use --quantization fp8, or none."
            )


def _assemble(weight: Weight, blocks: Iterator[Block], buffers: _Buffers) -> list[Tensor]:
    """Concatenate chunks of rows as they arrive, so that only one is in memory beside the result."""
    planes = weight.format.planes
    tensors: list[Tensor] = []
    top = 0
    for block in blocks:
        rows = len(block[0])
        if rows == weight.rows:
            return [piece.contiguous() for piece in block]
        if not tensors:
            heights = [plane.height(weight.rows) for plane in planes]
            tensors = [buffers.like(it, height) for it, height in zip(block, heights, strict=True)]
        targets = codecs.cut_rows(tuple(tensors), weight.format, slice(top, top + rows))
        for target, piece in zip(targets, block, strict=True):
            target.copy_(piece)
        top += rows
    return tensors


def open_source(spec: ModelSpec) -> Source:
    """Open a model's weights, after checking its manifest or its tensors' names and shapes.

    A converted checkpoint's shard is opened only when it is first needed.
    """
    if spec.kind == "random":
        return Source(spec, RandomStore(), RandomStore())
    model = ConvertedStore(spec) if spec.kind == "converted" else _published_store(spec)
    if spec.drafter_path:
        tensors = checked_drafter_tensors(
            list_drafter_tensors(spec.drafter_path), spec.arch, spec.drafter_path
        )
        return Source(spec, model, PublishedStore(spec.drafter_path, tensors))
    if spec.arch.medusa_heads and (spec.medusa_path or spec.kind == "published"):
        folder = spec.medusa_path or spec.path
        heads = published.checked_tensors(
            published.list_medusa_tensors(folder), spec.arch, folder, medusa=True
        )
        return Source(spec, model, PublishedStore(folder, heads))
    return Source(spec, model, model)


def _published_store(spec: ModelSpec) -> Store:
    if is_gguf(spec.path):
        from tp_engine.checkpoints.gguf.container import open_gguf
        from tp_engine.checkpoints.gguf.tensors import declared_tensors

        return PublishedStore(spec.path, declared_tensors(open_gguf(spec.path), spec.arch))
    listed = published.list_tensors(spec.path)
    return PublishedStore(spec.path, published.checked_tensors(listed, spec.arch, spec.path, spec.encodings))
