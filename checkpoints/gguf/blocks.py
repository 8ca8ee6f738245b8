"""GGML's tensor types, and how each is repacked into the planes of a kernel format.

A GGUF row is a sequence of quantization blocks. Each type's `planes` function takes [rows, blocks] of them,
and returns an array for each plane. No weight is rounded: each keeps the value that llama.cpp gives it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

import gguf
from tp_engine.quantization.formats import FORMATS, INT4, PUBLISHED_FORMATS, RARE_FORMATS, WeightFormat

if TYPE_CHECKING:
    from tp_engine.checkpoints.quantized.codecs import Block

Array = NDArray[Any]

SCALE = ("scale", "<f2")
MIN = ("min", "<f2")
SUB_SCALES = ("sub_scales", "u1", 12)  # Eight scales and eight mins, of 6 bits each.


@dataclass(frozen=True)
class BlockType:
    """A GGML tensor type, whose blocks are records of `fields` and hold `columns` weights each."""

    format: WeightFormat
    fields: np.dtype[Any]
    planes: Callable[[Array], tuple[Array, ...]]
    columns: int

    def read(self, data: NDArray[np.uint8], rows: range, columns: range, row_scale: float = 1.0) -> "Block":
        """Repack some rows and columns of `data` [rows, bytes per row] into the format's planes.

        `row_scale` is for NVFP4, whose scale for the whole matrix lies in a tensor of its own.
        """
        import torch

        from tp_engine.checkpoints.quantized.codecs import cut_columns
        from tp_engine.kernels.ops import torch_dtype

        first, skipped = divmod(columns.start, self.columns)
        blocks = data.view(self.fields)[
            rows.start : rows.stop, first : math.ceil(columns.stop / self.columns)
        ]
        arrays = self.planes(blocks)
        if self.format.has_row_scales:
            arrays = (*arrays, np.full(len(rows), row_scale, np.float32))
        tensors = []
        for plane, array in zip(self.format.planes, arrays, strict=True):
            owned = np.require(array, requirements=["C_CONTIGUOUS", "WRITEABLE"])
            as_bytes = torch.from_numpy(owned.reshape(-1).view(np.uint8))
            tensors.append(as_bytes.view(torch_dtype(plane.dtype)).view(len(rows), -1))
        return cut_columns(tuple(tensors), self.format, skipped, skipped + len(columns))


def _nibbles(runs: Array) -> Array:
    """Repack 4-bit codes so that each byte holds two adjacent weights.

    In a GGUF run of n bytes, the low nibbles are weights 0 to n - 1, and the high nibbles are the next n.
    """
    pairs = runs.view("<u2")
    first_half = (pairs & 0x0F) | ((pairs >> 4) & 0xF0)
    second_half = ((pairs >> 4) & 0x0F) | ((pairs >> 8) & 0xF0)
    return np.concatenate([first_half, second_half], axis=-1).astype(np.uint8)


def _fields(packed: Array, bits: int) -> Array:
    """Split bytes [..., n] into their fields [..., 8 / bits, n], starting from the lowest bit."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    fields: Array = (packed[..., None, :] >> shifts[:, None]) & (2**bits - 1)
    return fields


def _fields_by_byte(packed: Array, bits: int) -> Array:
    """Split bytes [rows, blocks, n] into [rows, blocks, n * 8 / bits], with a byte's fields side by side."""
    return _flat(_fields(packed, bits).swapaxes(-1, -2))


def _flat(array: Array) -> Array:
    """Flatten each block of an array [rows, blocks, ...]."""
    return array.reshape(*array.shape[:2], -1)


def _packed(fields: Array, bits: int) -> Array:
    """Pack neighbouring fields along the last axis into bytes, starting from the lowest bit."""
    per_byte = 8 // bits
    packed: Array = fields[..., ::per_byte].copy()
    for place in range(1, per_byte):
        packed |= fields[..., place::per_byte] << (place * bits)
    return packed


def _in_weight_order(runs: Array, bits: int) -> Array:
    """Repack 1- or 2-bit fields so that each byte holds adjacent weights.

    In a GGUF run of 32 bytes, field j of byte i belongs to weight 32 j + i.
    """
    return _packed(_fields(runs, bits), bits)


def _k_scales(blocks: Array) -> tuple[Array, ...]:
    """Unpack a K-quant's scales, mins, block scales and block mins.

    The last are negated, because GGUF subtracts its mins and the kernels add theirs.
    """
    first_scales, first_mins, rest = np.split(blocks["sub_scales"], 3, axis=-1)
    last_scales = (rest & 0x0F) | ((first_scales >> 6) << 4)
    last_mins = (rest >> 4) | ((first_mins >> 6) << 4)
    scales = np.concatenate([first_scales & 0x3F, last_scales], axis=-1)
    mins = np.concatenate([first_mins & 0x3F, last_mins], axis=-1)
    return scales, mins, blocks["scale"], -blocks["min"]


def _q2_k(blocks: Array) -> tuple[Array, ...]:
    both = blocks["sub_scales"]
    return _in_weight_order(blocks["low"], 2), both & 0x0F, both >> 4, blocks["scale"], -blocks["min"]


def _signed_scales(low: Array, high: Array) -> Array:
    """Join the lower four and the upper two bits of some scales, which are stored raised by 32."""
    scales: Array = (low | (high << 4)).view(np.int8) - np.int8(32)
    return scales


def _q3_k(blocks: Array) -> tuple[Array, ...]:
    low, high = np.split(blocks["sub_scales"], [8], axis=-1)
    scales = _signed_scales(_flat(_fields(low, 4)), _flat(_fields(high, 2)))
    return _in_weight_order(blocks["low"], 2), _in_weight_order(blocks["high"], 1), scales, blocks["scale"]


def _iq4_xs(blocks: Array) -> tuple[Array, ...]:
    scales = _signed_scales(
        _fields_by_byte(blocks["low_scales"], 4), _fields_by_byte(blocks["high_scales"], 2)
    )
    return _nibbles(blocks["low"]), scales, blocks["scale"]


def _nvfp4(blocks: Array) -> tuple[Array, ...]:
    """The scales are E4M3 with no sign, and llama.cpp reads that type's NaN as 0."""
    scales = blocks["sub_scales"]
    return _nibbles(blocks["low"]), np.where(scales == 0x7F, np.uint8(0), scales & 0x7F)


def _ternary(digits: Array, scale: Array) -> tuple[Array, ...]:
    """A weight is (digit - 1) * scale. Both factors are negated, so that any two bits fit int2's -2 to 1."""
    return _packed(3 - _flat(digits), 2), -scale


def _tq1_0(blocks: Array) -> tuple[Array, ...]:
    """A byte is a fraction in base 3. Multiplying it by a power of 3 brings one of its digits to the top."""
    powers = np.array([1, 3, 9, 27, 81], np.uint8)[:, None]
    runs = [(blocks["first"], powers), (blocks["second"], powers), (blocks["third"], powers[:4])]
    fractions = np.concatenate([_flat(run[..., None, :] * factors) for run, factors in runs], axis=-1)
    return _ternary(((fractions.astype(np.uint16) * 3) >> 8).astype(np.uint8), blocks["scale"])


# The lattice types, IQ1 to IQ3, store an index into a fixed grid for every 4 or 8 weights, and a sign for
# each weight. Each weight becomes a nibble of its magnitude's rank and its sign, as CODE_TABLES has them.


@cache
def _grid(type_name: str) -> Array:
    """Return each point of a type's grid as one integer, with a nibble for each of its weights."""
    decoder = getattr(gguf.quants, type_name)
    decoder.init_grid()
    ranks = np.searchsorted(decoder.grid_map, decoder.grid[0, 0]).astype(np.uint8)
    packed = _packed(ranks, 4)
    return packed.view(f"<u{packed.shape[1]}")[:, 0]


_BYTE_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
# For each byte of eight signs, the word whose nibbles have those signs as their bit 3.
SIGN_WORDS = _packed(_BYTE_BITS << 3, 4).view("<u4")[:, 0]
# Some types store only seven signs. The eighth makes the number of negative weights even.
EVEN_SIGNS = (np.arange(128) | (_BYTE_BITS[:128].sum(axis=1).astype(int) % 2 << 7)).astype(np.uint8)


def _lattice_codes(type_name: str, indices: Array, signs: Array) -> Array:
    """Return the nibbles for [rows, blocks, ...] indices into the grid, and a byte of signs for 8 weights."""
    magnitudes = np.ascontiguousarray(_grid(type_name)[_flat(indices)]).view("<u4")
    codes: Array = magnitudes | SIGN_WORDS[_flat(signs)]
    return codes


def _odd(scales: Array) -> Array:
    """Return the factor that each of a lattice type's small scales stands for."""
    return np.asarray(2 * scales + 1, np.int8)


def _joined_indices(low: Array, high: Array) -> Array:
    """Join the lower eight bits of each index with the rest."""
    indices: Array = _flat(low) | (_flat(high).astype(np.uint16) << 8)
    return indices


def _xxs(type_name: str, indices: Array, words: Array, scale: Array) -> tuple[Array, ...]:
    """Each of `words` serves 32 weights, with four times seven signs and then a 4-bit scale."""
    signs = EVEN_SIGNS[(words[..., None] >> np.array([0, 7, 14, 21], np.uint32)) & 0x7F]
    return _lattice_codes(type_name, indices, signs), _odd(words >> 28), scale


def _iq2_xs(blocks: Array) -> tuple[Array, ...]:
    codes = _lattice_codes("IQ2_XS", blocks["points"] & 0x1FF, EVEN_SIGNS[blocks["points"] >> 9])
    return codes, _odd(_fields_by_byte(blocks["sub_scales"], 4)), blocks["scale"]


def _with_whole_signs(type_name: str, high_bits: int, blocks: Array) -> tuple[Array, ...]:
    indices = _joined_indices(blocks["low"], _fields_by_byte(blocks["high"], high_bits))
    scales = _odd(_fields_by_byte(blocks["sub_scales"], 4))
    return _lattice_codes(type_name, indices, blocks["signs"]), scales, blocks["scale"]


def _iq1_codes(low: Array, high: Array, is_lowered: Array) -> Array:
    """A weight is -1, 0 or 1, raised or lowered by 1/8. A lowered one is minus its opposite, raised."""
    raised = _lattice_codes("IQ1_S", _joined_indices(low, high), np.zeros_like(low))
    return np.where(_flat(is_lowered), np.uint32(0xAAAAAAAA) - raised, raised)


def _iq1_s(blocks: Array) -> tuple[Array, ...]:
    """Each of `words` serves 32 weights, with four 3-bit tops of indices, a 3-bit scale and a sign."""
    words = blocks["words"]
    high = (words[..., None] >> np.array([0, 3, 6, 9], np.uint16)) & 7
    codes = _iq1_codes(blocks["low"], high, np.repeat(words >> 15, 4, axis=-1))
    return codes, _odd((words >> 12) & 7), blocks["scale"]


def _iq1_m(blocks: Array) -> tuple[Array, ...]:
    """Each of `words` has four 3-bit scales, and then a quarter of the block's float16 scale."""
    high = _fields_by_byte(blocks["high"], 4)
    words = blocks["words"]
    scales = _flat((words[..., None] >> np.array([0, 3, 6, 9], np.uint16)) & 7)
    scale = np.bitwise_or.reduce((words >> 12) << np.array([0, 4, 8, 12], np.uint16), axis=-1)
    return _iq1_codes(blocks["low"], high & 7, high >> 3), _odd(scales), scale


def _type(
    format: WeightFormat | str, fields: list[Any], planes: Callable[[Array], Any], columns: int = 0
) -> BlockType:
    if isinstance(format, str):
        format = (PUBLISHED_FORMATS | RARE_FORMATS)[format]
    return BlockType(format, np.dtype(fields), planes, columns or format.column_unit)


def _float(name: str, size: int) -> BlockType:
    return BlockType(FORMATS[name], np.dtype(f"<u{size}"), lambda values: (values,), columns=1)


# By the name of the GGML type.
BLOCK_TYPES = {
    "F32": _float("float32", 4),
    "F16": _float("float16", 2),
    "BF16": _float("bfloat16", 2),
    "Q8_0": _type("q8_0", [SCALE, ("codes", "i1", 32)], lambda it: (it["codes"], it["scale"])),
    "Q4_0": _type(INT4, [SCALE, ("low", "u1", 16)], lambda it: (_nibbles(it["low"]), it["scale"])),
    "Q4_1": _type(
        "q4_1",
        [SCALE, MIN, ("low", "u1", 16)],
        lambda it: (_nibbles(it["low"]), it["scale"], it["min"]),
    ),
    "Q5_0": _type(
        "q5_0",
        [SCALE, ("high", "u1", 4), ("low", "u1", 16)],
        lambda it: (_nibbles(it["low"]), it["high"], it["scale"]),
    ),
    "Q5_1": _type(
        "q5_1",
        [SCALE, MIN, ("high", "u1", 4), ("low", "u1", 16)],
        lambda it: (_nibbles(it["low"]), it["high"], it["scale"], it["min"]),
    ),
    "Q2_K": _type("q2_k", [("sub_scales", "u1", 16), ("low", "u1", (2, 32)), SCALE, MIN], _q2_k),
    "Q3_K": _type(
        "q3_k", [("high", "u1", 32), ("low", "u1", (2, 32)), ("sub_scales", "u1", 12), SCALE], _q3_k
    ),
    "Q4_K": _type(
        "q4_k",
        [SCALE, MIN, SUB_SCALES, ("low", "u1", (4, 32))],
        lambda it: (_nibbles(it["low"]), *_k_scales(it)),
    ),
    "Q5_K": _type(
        "q5_k",
        [SCALE, MIN, SUB_SCALES, ("high", "u1", 32), ("low", "u1", (4, 32))],
        lambda it: (_nibbles(it["low"]), _in_weight_order(it["high"], 1), *_k_scales(it)),
    ),
    "Q6_K": _type(
        "q6_k",
        [("low", "u1", (2, 64)), ("high", "u1", (2, 32)), ("sub_scales", "i1", 16), SCALE],
        lambda it: (_nibbles(it["low"]), _in_weight_order(it["high"], 2), it["sub_scales"], it["scale"]),
    ),
    "MXFP4": _type(
        "mxfp4",
        [("exponent", "u1"), ("low", "u1", 16)],
        lambda it: (_nibbles(it["low"]), it["exponent"]),
    ),
    "NVFP4": _type("nvfp4", [("sub_scales", "u1", 4), ("low", "u1", (4, 8))], _nvfp4, columns=64),
    "IQ4_NL": _type("iq4_nl", [SCALE, ("low", "u1", 16)], lambda it: (_nibbles(it["low"]), it["scale"])),
    "IQ4_XS": _type(
        "iq4_xs", [SCALE, ("high_scales", "u1", 2), ("low_scales", "u1", 4), ("low", "u1", (8, 16))], _iq4_xs
    ),
    "IQ3_S": _type(
        "iq3_s",
        [SCALE, ("low", "u1", 64), ("high", "u1", 8), ("signs", "u1", 32), ("sub_scales", "u1", 4)],
        partial(_with_whole_signs, "IQ3_S", 1),
    ),
    "IQ3_XXS": _type(
        "iq3_xxs",
        [SCALE, ("indices", "u1", 64), ("words", "<u4", 8)],
        lambda it: _xxs("IQ3_XXS", it["indices"], it["words"], it["scale"]),
    ),
    "IQ2_S": _type(
        "iq2_xs",
        [SCALE, ("low", "u1", 32), ("signs", "u1", 32), ("high", "u1", 8), ("sub_scales", "u1", 8)],
        partial(_with_whole_signs, "IQ2_S", 2),
    ),
    "IQ2_XS": _type("iq2_xs", [SCALE, ("points", "<u2", 32), ("sub_scales", "u1", 8)], _iq2_xs),
    "IQ2_XXS": _type(
        "iq2_xxs",
        [SCALE, ("groups", [("indices", "u1", 4), ("word", "<u4")], 8)],
        lambda it: _xxs("IQ2_XXS", it["groups"]["indices"], it["groups"]["word"], it["scale"]),
    ),
    "IQ1_M": _type("iq1_m", [("low", "u1", 32), ("high", "u1", 16), ("words", "<u2", 4)], _iq1_m),
    "IQ1_S": _type("iq1_s", [SCALE, ("low", "u1", 32), ("words", "<u2", 8)], _iq1_s),
    "TQ2_0": _type(
        "ternary", [("low", "u1", (2, 32)), SCALE], lambda it: _ternary(_fields(it["low"], 2), it["scale"])
    ),
    "TQ1_0": _type("ternary", [("first", "u1", 32), ("second", "u1", 16), ("third", "u1", 4), SCALE], _tq1_0),
}
