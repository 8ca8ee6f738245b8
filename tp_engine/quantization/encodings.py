"""How pre-quantized safetensors files lay out a matrix, and the kernel format that each layout maps to."""

import math
from dataclasses import dataclass
from enum import StrEnum
from functools import cache

from tp_engine.quantization.formats import CODE_BITS, FORMATS, PUBLISHED_FORMATS, WeightFormat

WHOLE = 0  # As a group size, this means all the rows or all the columns.
MAX_KERNEL_GROUP = 128  # A wider group is split, and its scale is repeated.


class Packing(StrEnum):
    """How the quantized values of a matrix of N outputs by K inputs are packed. A word is an int32."""

    BYTES = "bytes"  # [N, K]
    NIBBLES = "nibbles"  # [N, K / 2] uint8
    WORDS = "words"  # [N, K / codes in a word], as compressed-tensors packs integers
    GPTQ_V2 = "gptq_v2"  # WORDS, with every tensor transposed
    GPTQ = "gptq"  # Like GPTQ_V2, but each zero point is stored minus one.
    AWQ = "awq"  # [K, N / 8] words, each holding the even outputs and then the odd ones

    @property
    def has_inputs_first(self) -> bool:
        return self in (Packing.GPTQ, Packing.GPTQ_V2, Packing.AWQ)


@dataclass(frozen=True)
class Encoding:
    """The packing, type and scale granularity that a quantization_config gives some matrices."""

    packing: Packing
    codes: str  # int2, int3, int4, int8, fp8 or e2m1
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

    def words_for(self, codes: int) -> int:
        """Return the int32 words that hold so many codes. Codes of 3 bits lie 32 to three words."""
        return 3 * math.ceil(codes / 32) if self.bits == 3 else math.ceil(codes / self.codes_in_word)

    def scales_shape(self, rows: int, columns: int) -> tuple[int, int]:
        """Return the shape of the matrix's scales. The last group along each axis may be partial."""
        return math.ceil(rows / (self.group_rows or rows)), math.ceil(columns / (self.group or columns))

    def __str__(self) -> str:
        if self.group_rows == 1:
            span = f"{self.group} columns" if self.group else "row"
        else:
            span = f"{self.group_rows} by {self.group} block" if self.group else "tensor"
        return f"{self.codes} with a scale for each {span}"


@cache
def kernel_format(encoding: Encoding, columns: int, scale_type: str) -> WeightFormat:
    """Return the kernel format that represents this encoding's weights exactly."""
    if encoding.codes == "e2m1":
        return PUBLISHED_FORMATS["nvfp4" if encoding.group == 16 else "mxfp4"]
    _, groups = encoding.scales_shape(1, columns)
    if groups == 1 and encoding.bits == 8 and not encoding.has_zeros:
        return FORMATS[encoding.codes]

    is_indexed = encoding.is_act_order and groups > 1
    if is_indexed:
        group = encoding.group
    elif groups == 1:
        group = max(32, math.gcd(columns, MAX_KERNEL_GROUP))
    else:
        group = math.gcd(encoding.group, MAX_KERNEL_GROUP)
    # The kernels sort only nibbles and bytes by group, and read int3's high bits 32 columns at a time.
    is_widened = encoding.bits < 4 and (is_indexed or group % 32)
    return WeightFormat(
        "int4" if is_widened else encoding.codes,
        scales="float32" if encoding.codes == "fp8" else scale_type,
        group=group,
        offsets="zeros" if encoding.has_zeros else None,
        indexed_groups=groups if is_indexed else 0,
    )
