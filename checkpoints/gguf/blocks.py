"""GGML's tensor types, and how each is repacked into the planes of a kernel format.

A GGUF row is a sequence of quantization blocks. Each type's `planes` function takes [rows, blocks] of them,
and returns an array for each plane.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tp_engine.quantization.formats import FORMATS, INT4, PUBLISHED_FORMATS, WeightFormat

if TYPE_CHECKING:
    from tp_engine.checkpoints.quantized.codecs import Block

Array = NDArray[Any]

SCALE = ("scale", "<f2")
MIN = ("min", "<f2")
SUB_SCALES = ("sub_scales", "u1", 12)  # Eight scales and eight mins, of 6 bits each.


@dataclass(frozen=True)
class BlockType:
    """A GGML tensor type. Each of its blocks holds `format.column_unit` weights."""

    format: WeightFormat
    fields: np.dtype[Any]
    planes: Callable[[Array], tuple[Array, ...]]

    def read(self, data: NDArray[np.uint8], rows: range, columns: range) -> "Block":
        """Repack some rows and columns of `data` [rows, bytes per row] into the format's planes."""
        import torch

        from tp_engine.kernels.ops import torch_dtype

        unit = self.format.column_unit
        blocks = data.view(self.fields)[rows.start : rows.stop, columns.start // unit : columns.stop // unit]
        tensors = []
        for plane, array in zip(self.format.planes, self.planes(blocks), strict=True):
            owned = np.require(array, requirements=["C_CONTIGUOUS", "WRITEABLE"])
            as_bytes = torch.from_numpy(owned.reshape(-1).view(np.uint8))
            tensors.append(as_bytes.view(torch_dtype(plane.dtype)).view(len(rows), -1))
        return tuple(tensors)


def _nibbles(runs: Array) -> Array:
    """Repack 4-bit codes so that each byte holds two adjacent weights.

    In a GGUF run of n bytes, the low nibbles are weights 0 to n - 1, and the high nibbles are the next n.
    """
    pairs = runs.view("<u2")
    first_half = (pairs & 0x0F) | ((pairs >> 4) & 0xF0)
    second_half = ((pairs >> 4) & 0x0F) | ((pairs >> 8) & 0xF0)
    return np.concatenate([first_half, second_half], axis=-1).astype(np.uint8)


def _high_bits(runs: Array, bits: int) -> Array:
    """Repack the high bits of 5- and 6-bit codes into weight order.

    In a GGUF run of 32 bytes, field j of byte i belongs to weight 32 j + i.
    """
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    fields = (runs[..., None, :] >> shifts[:, None]) & (2**bits - 1)  # [..., field, 32]
    packed: Array = fields[..., :: len(shifts)].copy()
    for place in range(1, len(shifts)):
        packed |= fields[..., place :: len(shifts)] << shifts[place]
    return packed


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


def _type(format: WeightFormat | str, fields: list[Any], planes: Callable[[Array], Any]) -> BlockType:
    return BlockType(
        PUBLISHED_FORMATS[format] if isinstance(format, str) else format, np.dtype(fields), planes
    )


def _float(name: str, size: int) -> BlockType:
    return BlockType(FORMATS[name], np.dtype(f"<u{size}"), lambda values: (values,))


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
    "Q4_K": _type(
        "q4_k",
        [SCALE, MIN, SUB_SCALES, ("low", "u1", (4, 32))],
        lambda it: (_nibbles(it["low"]), *_k_scales(it)),
    ),
    "Q5_K": _type(
        "q5_k",
        [SCALE, MIN, SUB_SCALES, ("high", "u1", 32), ("low", "u1", (4, 32))],
        lambda it: (_nibbles(it["low"]), _high_bits(it["high"], 1), *_k_scales(it)),
    ),
    "Q6_K": _type(
        "q6_k",
        [("low", "u1", (2, 64)), ("high", "u1", (2, 32)), ("sub_scales", "i1", 16), SCALE],
        lambda it: (_nibbles(it["low"]), _high_bits(it["high"], 2), it["sub_scales"], it["scale"]),
    ),
    "MXFP4": _type(
        "mxfp4",
        [("exponent", "u1"), ("low", "u1", 16)],
        lambda it: (_nibbles(it["low"]), it["exponent"]),
    ),
}
