"""Gathers the tensors of each quantized matrix, and checks them against the config's encodings."""

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tp_engine.checkpoints.entry import AnyEntry, Entry, PackedEntry
from tp_engine.checkpoints.hf.names import first_part
from tp_engine.errors import InputError
from tp_engine.quantization.encodings import Encoding, Packing, kernel_format
from tp_engine.quantization.formats import WeightFormat

if TYPE_CHECKING:
    from tp_engine.checkpoints.quantized.codecs import Block

# The last part of a tensor's name, and its field of QuantizedModule.
FIELDS = {
    **dict.fromkeys(("weight", "qweight", "weight_packed", "weight_blocks"), "codes"),
    **dict.fromkeys(("scales", "weight_scale", "weight_scale_inv"), "scales"),  # All of them multiply.
    **dict.fromkeys(("qzeros", "weight_zero_point"), "zeros"),
    **dict.fromkeys(("g_idx", "weight_g_idx"), "group_of"),
    "weight_scale_2": "factor",
    "weight_global_scale": "divisor",
}
KV_SCALES = ("k_scale", "v_scale", "kv_scale", "k_zero_point", "v_zero_point")
# These say how other engines round activations, which we keep at least as exact.
# The scales of the KV cache are read apart, by kv_scales.py.
NOT_NEEDED = {
    *KV_SCALES,
    *("input_scale", "input_scale_ub", "input_zero_point", "input_global_scale", "activation_scale"),
    *("output_scale", "output_zero_point", "q_scale", "q_zero_point", "prob_scale", "weight_shape"),
}
FLOATS = ("float32", "float16", "bfloat16")
EXPONENTS = ("uint8", "e8m0")


@dataclass(frozen=True)
class QuantizedModule:
    """One matrix's tensors. Once they are checked, each has its outputs first."""

    codes: Entry
    scales: Entry
    zeros: Entry | None = None
    group_of: Entry | None = None  # [columns]
    factor: Entry | None = None  # One number that multiplies the matrix,
    divisor: Entry | None = None  # or divides it.


def _has_kv_scales(names: Iterable[str]) -> bool:
    return any(name.rpartition(".")[2] in KV_SCALES for name in names)


def pack_modules(
    tensors: Mapping[str, AnyEntry], shapes: Mapping[str, tuple[int, ...]], encodings: Sequence[Encoding]
) -> dict[str, AnyEntry]:
    """The same tensors, but with one `MODULE.weight` for all those of a quantized matrix.

    `shapes` are those that the model declares.
    """
    if not encodings and not _has_kv_scales(tensors):
        return dict(tensors)
    result = {name: entry for name, entry in tensors.items() if name.rpartition(".")[2] not in NOT_NEEDED}
    names: dict[str, dict[str, str]] = {}  # By module, and then by field.
    for name in result:
        module, _, suffix = name.rpartition(".")
        if suffix in FIELDS:
            names.setdefault(module, {})[FIELDS[suffix]] = name

    for module, fields in names.items():
        shape = shapes.get(first_part(f"{module}.weight"), ())
        if len(shape) != 2 or not encodings or not {"codes", "scales"} <= fields.keys():
            continue
        entries = {field: it for field, name in fields.items() if isinstance(it := result.pop(name), Entry)}
        if second_codes := result.get(f"{module}.weight"):
            raise InputError(f"{second_codes.name} has the same weights as {entries['codes'].name}.")
        result[f"{module}.weight"] = _first_fit(QuantizedModule(**entries), shape[1], encodings)
        bias = result.get(f"{module}.bias")
        if first_part(f"{module}.bias") not in shapes and isinstance(bias, Entry) and _is_all_zeros(bias):
            del result[f"{module}.bias"]  # AutoGPTQ gave every matrix one.
    return result


def _is_all_zeros(entry: Entry) -> bool:
    return entry.peek is not None and not entry.peek().any()


def _first_fit(module: QuantizedModule, columns: int, encodings: Sequence[Encoding]) -> PackedEntry:
    """Interpret a module by the first encoding that its tensors fit."""
    problems = []
    for encoding in encodings:
        try:
            return _packed_entry(module, columns, encoding)
        except InputError as error:
            problems.append(f"As {encoding}, {error}.")
    raise InputError(" ".join((f"{module.codes.name} disagrees with its config.", *problems[:3])))


def _packed_entry(stored: QuantizedModule, columns: int, encoding: Encoding) -> PackedEntry:
    codes, rows = _checked_codes(stored.codes, columns, encoding)
    grid = encoding.scales_shape(rows, columns)
    module = replace(
        stored,
        codes=codes,
        scales=_checked(stored.scales, grid, _scale_types(encoding), encoding),
        zeros=_checked_zeros(stored.zeros, grid, encoding),
    )
    _check_global_scale(module, encoding)
    if module.group_of is not None:
        _check(module.group_of, (columns,), ("int32", "int64"))
    format = kernel_format(encoding, columns, module.scales.dtype)
    column_order = _column_order(module.group_of, format) if format.indexed_groups else 0

    def read(rows: range, wanted: range) -> "Block":
        from tp_engine.checkpoints.quantized.bits import Slice

        return Slice(module, encoding, format, rows, wanted, width=columns).planes()

    return PackedEntry(stored.codes.name, (rows, columns), format, read, column_order)


def _checked_codes(codes: Entry, columns: int, encoding: Encoding) -> tuple[Entry, int]:
    """Check the quantized weights, and return them with their row count, which may span fused matrices."""
    if encoding.packing is Packing.NIBBLES and len(codes.shape) == 3:  # gpt-oss has an axis of groups.
        codes = codes.reshaped((codes.shape[0], codes.shape[1] * codes.shape[2]))
    if len(codes.shape) != 2 or 0 in codes.shape:
        raise InputError(f"it is not a matrix: its shape is {list(codes.shape)}")
    height = codes.shape[1] if encoding.packing.has_inputs_first else codes.shape[0]
    match encoding.packing:
        case Packing.BYTES:
            return _checked(codes, (height, columns), (encoding.codes,), encoding), height
        case Packing.NIBBLES:
            if codes.dtype == "int8":  # DeepSeek V4 stores the same bytes as signed.
                codes = codes.as_unsigned()
            return _checked(codes, (height, math.ceil(columns / 2)), ("uint8",), encoding), height
        case Packing.AWQ:
            return _checked(codes, (height, columns), ("int32",), encoding), height * encoding.codes_in_word
    words = encoding.words_for(columns)
    return _checked(codes, (height, words), ("int32",), encoding), height


def _scale_types(encoding: Encoding) -> tuple[str, ...]:
    if encoding.codes == "e2m1":
        return ("fp8",) if encoding.group == 16 else EXPONENTS
    return (*FLOATS, *EXPONENTS) if encoding.codes == "fp8" else FLOATS


def _checked_zeros(zeros: Entry | None, grid: tuple[int, int], encoding: Encoding) -> Entry | None:
    if zeros is None:
        if encoding.has_zeros:
            raise InputError("its zero points are missing")
        return None
    if zeros.dtype == "int32" and encoding.packing is not Packing.BYTES and encoding.group_rows == 1:
        height, groups = grid
        return _checked(zeros, (encoding.words_for(height), groups), ("int32",), encoding)
    return _checked(zeros, grid, ("fp8" if encoding.codes == "fp8" else "int8",), encoding)


def _check_global_scale(module: QuantizedModule, encoding: Encoding) -> None:
    scales = [entry for entry in (module.factor, module.divisor) if entry is not None]
    wanted = 1 if (encoding.codes, encoding.group) == ("e2m1", 16) else 0
    if len(scales) != wanted:
        raise InputError(f"it has {len(scales)} global scales, and not {wanted}")
    for entry in scales:
        _check(entry, (1,), FLOATS)


def _column_order(group_of: Entry | None, format: WeightFormat) -> int:
    """Check an act-order g_idx, and return its hash."""
    import numpy as np

    if group_of is None or group_of.peek is None:
        raise InputError("its g_idx is missing")
    groups = group_of.peek().reshape(-1).astype(np.int64)
    if len(groups) % format.column_unit:
        raise InputError(f"it has act-order, which needs a multiple of {format.column_unit} columns")
    if groups.min() < 0 or groups.max() >= format.indexed_groups or np.bincount(groups).max() > format.group:
        raise InputError(f"{group_of.name} is not {format.indexed_groups} groups of up to {format.group}")
    return zlib.crc32(groups.data) << 32 | zlib.adler32(groups.data)


def _checked(entry: Entry, shape: tuple[int, int], dtypes: tuple[str, ...], encoding: Encoding) -> Entry:
    """Check a tensor against `shape`, and return a view of it. Both have the output dimension first."""
    if not encoding.packing.has_inputs_first:
        _check(entry, shape, dtypes)
        return entry if entry.shape == shape else entry.reshaped(shape)
    _check(entry, shape[::-1], dtypes)
    return entry.reshaped(shape[::-1]).transposed()


def _check(entry: Entry, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> None:
    """Check a tensor's dtype and shape. Axes of size 1 are ignored, since tools differ in keeping them."""
    if entry.dtype not in dtypes:
        raise InputError(f"{entry.name} must be {' or '.join(dtypes)}, and is {entry.dtype}")
    if [size for size in entry.shape if size != 1] != [size for size in shape if size != 1]:
        raise InputError(f"{entry.name} must have shape {list(shape)}, and has {list(entry.shape)}")
