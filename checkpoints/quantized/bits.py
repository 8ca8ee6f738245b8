"""Repacks a slice of a pre-quantized matrix into the planes of its kernel format, without requantizing."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tp_engine.checkpoints.quantized.codecs import Block
from tp_engine.checkpoints.quantized.modules import EXPONENTS, QuantizedModule
from tp_engine.errors import InputError
from tp_engine.kernels.gemm.planes import pack_codes
from tp_engine.kernels.ops import torch_dtype
from tp_engine.quantization.encodings import Encoding, Packing
from tp_engine.quantization.formats import WeightFormat

AWQ_NIBBLES = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])  # The nibble that holds each of a word's eight outputs.
ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


def _fields(words: Tensor, bits: int) -> Tensor:
    """Split int32 [rows, words] into uint8 fields, as one stream from the lowest bit.

    A field of 3 bits may cross from one word into the next, but every `bits` bytes hold eight whole fields.
    """
    runs = words.clone(memory_format=torch.contiguous_format).view(torch.uint8).unflatten(1, (-1, bits)).int()
    joined = (runs << torch.arange(0, 8 * bits, 8, dtype=torch.int32)).sum(2, keepdim=True, dtype=torch.int32)
    fields: Tensor = (joined >> torch.arange(0, 8 * bits, bits, dtype=torch.int32)) & (2**bits - 1)
    return fields.to(torch.uint8).flatten(1)


@dataclass(frozen=True)
class Slice:
    """Some rows and columns of a matrix that is `width` wide. Columns beyond that are padding."""

    module: QuantizedModule
    encoding: Encoding
    format: WeightFormat
    rows: range
    columns: range
    width: int

    def planes(self) -> Block:
        planes = [*(self._narrow_codes() if self.encoding.bits < 4 else [self._codes()]), self._scales()]
        zeros = self._zeros()
        if zeros is not None and self.format.offsets:
            planes.append(zeros.to(torch.int8))
        elif zeros is not None and zeros.any():
            raise InputError(
                f"{self.module.codes.name} has zero points, though the config says that it is symmetric. "
                "Check sym and checkpoint_format there."
            )
        if self.format.has_row_scales:
            planes.append(self._global_scale().repeat(len(self.rows), 1))
        if self.format.indexed_groups:
            planes.append(self._group_of()[None])
        elif self.module.group_of is not None:
            self._check_groups_are_runs()
        return tuple(planes)

    @property
    def _real_columns(self) -> range:
        return range(self.columns.start, min(self.columns.stop, self.width))

    def _codes(self) -> Tensor:
        stored = self.module.codes.load()
        if self.encoding.packing is Packing.AWQ:
            data = self._bytes_of_awq(stored.T)
        elif stored.dtype == torch.int32:
            data = self._bytes_of_words(stored)
        else:
            span = self._byte_span(self._real_columns)
            data = stored.view(torch.uint8)[self.rows.start : self.rows.stop, span]
        plane = self.format.planes[0]
        if padding := plane.width(len(self.columns)) - data.shape[1]:
            data = torch.nn.functional.pad(data, (0, padding))
        return data.view(torch_dtype(plane.dtype))

    def _narrow_codes(self) -> list[Tensor]:
        """Repack codes of 2 or 3 bits into the planes of the kernel format, which may have 4."""
        columns = self._real_columns
        words = slice(self.encoding.words_for(columns.start), self.encoding.words_for(columns.stop))
        codes = _fields(self.module.codes.load()[self.rows.start : self.rows.stop, words], self.encoding.bits)
        codes = torch.nn.functional.pad(codes, (0, len(self.columns) - codes.shape[1]))
        return pack_codes(codes + (2 ** (self.format.bits - 1) - 2 ** (self.encoding.bits - 1)), self.format)

    def _byte_span(self, columns: range) -> slice:
        bits = self.encoding.bits
        return slice(columns.start * bits // 8, -(-columns.stop * bits // 8))

    def _bytes_of_words(self, words: Tensor) -> Tensor:
        span = self._byte_span(self._real_columns)
        first_word = span.start // 4
        words = words[self.rows.start : self.rows.stop, first_word : -(-span.stop // 4)]
        data = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        data = data[:, span.start - 4 * first_word : span.stop - 4 * first_word]
        # Both sizes are stored unsigned. Our nibbles are too, and our bytes are signed.
        return data if self.encoding.bits == 4 else data ^ 0x80

    def _bytes_of_awq(self, words: Tensor) -> Tensor:
        """Repack AWQ's int32 `words` [columns, rows / 8] into bytes [rows, columns / 2]."""
        first_word = self.rows.start // 8
        columns = self._real_columns
        data = words.view(torch.uint8)[
            columns.start : columns.stop, 4 * first_word : 4 * -(-self.rows.stop // 8)
        ]
        if len(data) % 2:
            data = torch.nn.functional.pad(data, (0, 0, 0, 1))
        even = data[0::2]
        odd = data[1::2]
        # Each is [rows / 2, columns / 2]: for each stored byte, the row in its low or its high nibble.
        low = ((even & 0x0F) | (odd << 4)).T
        high = ((even >> 4) | (odd & 0xF0)).T
        by_nibble = torch.stack([low, high], dim=1).flatten(0, 1)
        rows = torch.arange(self.rows.start, self.rows.stop) - 8 * first_word
        return by_nibble[rows // 8 * 8 + AWQ_NIBBLES[rows % 8]]

    def _scale_rows(self) -> Tensor:
        rows = torch.arange(self.rows.start, self.rows.stop)
        return rows // self.encoding.group_rows if self.encoding.group_rows else torch.zeros_like(rows)

    def _regroup(self, grid: Tensor) -> Tensor:
        """Convert `grid` from a column per published group to a column per kernel group of this slice."""
        if self.format.indexed_groups or not self.format.group:
            return grid
        starts = torch.arange(self.columns.start, self.columns.stop, self.format.group)
        return grid[:, starts.clamp(max=self.width - 1) // (self.encoding.group or self.width)]

    def _scales(self) -> Tensor:
        stored = self.module.scales.load()
        if stored.element_size() == 1:  # torch cannot index all of its one-byte floats.
            stored = stored.view(torch.uint8)
        scales = self._regroup(stored[self._scale_rows()])
        dtype = torch_dtype(next(plane.dtype for plane in self.format.planes if plane.suffix == ".scales"))
        if self.encoding.codes == "e2m1":
            return scales.view(dtype)
        if self.module.scales.dtype in EXPONENTS:
            return torch.exp2(scales.double() - 127).to(dtype)
        return scales.to(dtype)

    def _zeros(self) -> Tensor | None:
        """Return the zero points as signed values, like the codes, or None if there are none."""
        if self.module.zeros is None:
            return None
        stored = self.module.zeros.load()
        rows = self._scale_rows()
        if stored.dtype != torch.int32:
            return self._regroup(stored.view(torch.int8)[rows])
        bits = self.encoding.bits
        if bits == 3:
            zeros = self._regroup(_fields(stored.T, bits).T[rows]).long()
            return (zeros + (self.encoding.packing is Packing.GPTQ)) % 8 - 4
        words = self._regroup(stored[rows // self.encoding.codes_in_word]).long()
        if self.encoding.packing is Packing.GPTQ:
            # GPTQ subtracts its ones from whole words, so a zero point of 0 has borrowed from its neighbour.
            words = words + ONE_IN_EACH_FIELD[bits]
        places = rows % self.encoding.codes_in_word
        if self.encoding.packing is Packing.AWQ:
            places = AWQ_NIBBLES[places]
        middle = 1 << (bits - 1)
        return ((words >> (places[:, None] * bits)) & (2 * middle - 1)) - middle

    def _global_scale(self) -> Tensor:
        if self.module.factor is not None:
            return self.module.factor.load().float().reshape(1, 1)
        assert self.module.divisor is not None
        return self.module.divisor.load().float().reshape(1, 1).reciprocal()

    def _group_of(self) -> Tensor:
        assert self.module.group_of is not None
        columns = self._real_columns
        return self.module.group_of.load().reshape(-1)[columns.start : columns.stop].int()

    def _check_groups_are_runs(self) -> None:
        columns = self._real_columns
        runs = torch.arange(columns.start, columns.stop) // (self.encoding.group or self.width)
        if not self._group_of().equal(runs.int()):
            raise InputError(
                f"{self.module.codes.name} has its groups out of order, though the config says that it has "
                "no act-order. Check desc_act or actorder, and group_size, there."
            )
