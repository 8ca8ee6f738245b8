"""How published safetensors files lay out a quantized matrix, and the kernel format that each becomes."""

import math
from dataclasses import dataclass
from enum import StrEnum
from functools import cache

from tp_engine.quantization.formats import CODE_BITS, FORMATS, PUBLISHED_FORMATS, WeightFormat

WHOLE = 0  # As a count of rows or columns: all of them.
WIDEST_GROUP = 128  # The scale of a wider group is repeated.


class Packing(StrEnum):
    """The tensor that holds the codes of a matrix of N outputs by K inputs. A word is an int32."""

    BYTES = "bytes"  # [N, K]
    NIBBLES = "nibbles"  # [N, K / 2] uint8
    WORDS = "words"  # [N, K / codes in a word], as compressed-tensors packs integers
    GPTQ_V2 = "gptq_v2"  # WORDS, with every tensor transposed
    GPTQ = "gptq"  # The same, but it stores each zero less one.
    AWQ = "awq"  # [K, N / 8] words, each holding the even outputs and then the odd ones

    @property
    def has_inputs_first(self) -> bool:
        return self in (Packing.GPTQ, Packing.GPTQ_V2, Packing.AWQ)


@dataclass(frozen=True)
class Encoding:
    """What a quantization_config says about some of a model's matrices."""

    packing: Packing
    codes: str  # int4, int8, fp8 or e2m1
    group: int = WHOLE  # Columns that share a scale.
    group_rows: int = 1  # Rows that share a scale.
    has_zeros: bool = False
    is_act_order: bool = False

    @property
    def bits(self) -> int:
        return CODE_BITS[self.codes]

    @property
    def codes_in_word(self) -> int:
        return 32 // self.bits

    def scales_shape(self, rows: int, columns: int) -> tuple[int, int]:
        """Last groups may be partial."""
        return math.ceil(rows / (self.group_rows or rows)), math.ceil(columns / (self.group or columns))

    def __str__(self) -> str:
        if self.group_rows == 1:
            span = f"{self.group} columns" if self.group else "row"
        else:
            span = f"{self.group_rows} by {self.group} block" if self.group else "tensor"
        return f"{self.codes} with a scale for each {span}"


@cache
def kernel_format(encoding: Encoding, columns: int, scale_type: str) -> WeightFormat:
    """The format that holds exactly the same numbers."""
    if encoding.codes == "e2m1":
        return PUBLISHED_FORMATS["nvfp4" if encoding.group == 16 else "mxfp4"]
    _, groups = encoding.scales_shape(1, columns)
    if groups == 1 and encoding.bits == 8 and not encoding.has_zeros:
        return FORMATS[encoding.codes]

    is_indexed = encoding.is_act_order and groups > 1
    if is_indexed:
        group = encoding.group
    elif groups == 1:
        group = max(32, math.gcd(columns, WIDEST_GROUP))
    else:
        group = math.gcd(encoding.group, WIDEST_GROUP)
    return WeightFormat(
        encoding.codes,
        scales="float32" if encoding.codes == "fp8" else scale_type,
        group=group,
        offsets="zeros" if encoding.has_zeros else None,
        indexed_groups=groups if is_indexed else 0,
    )
