"""What differs between GPUs: the tile sizes, the number of SMs, and the instructions."""

import math
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cached_property
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.runtime.gpu.host import next_power_of_2
from tp_engine.kernels.runtime.gpu.tiles import (
    AttentionTile,
    ChosenFile,
    GemvSize,
    MatmulTile,
    choose_file,
    parse_tiles,
)
from tp_engine.kernels.runtime.gpu.workspace import PAIR_TILES
from tp_engine.quantization.formats import SMALLEST_GROUP, WeightFormat

# Triton's own functions, like ours, are bound to the compiler or the interpreter when they are imported.
IS_INTERPRETED = not isinstance(tl.sum, triton.JITFunction)
IS_COMPILED = tl.constexpr(not IS_INTERPRETED)  # For kernels, since the interpreter runs no inline assembly.
LARGEST_HEAD = 512
# An ample limit. With none given, ptxas may spill a little to reach a round number.
ROW_KERNEL_REGISTERS = 128
HOPPER = 9
BLACKWELL = 10
SMALL_BLACKWELL = 12  # The RTX 50 series, which multiplies as Ada does.
FULL_SHARE = 0.95  # The share of the SMs that counts as full: 128 thread blocks fill a card that has 132.
FP8_TOKENS = (16, 32, 64, 128, 256)  # The token counts that the tiles for fp8 inputs are named after.

# float32 has no exact tensor-core instruction, and is there for parity rather than speed.
FLOAT32_ATTENTION = AttentionTile(rows=32, span=16, warps=8, stages=1, registers=255, per_sm=2)
FLOAT32_MATMUL = MatmulTile(rows=64, tokens=32, depth=32, warps=8, stages=2, per_sm=2)


class AttentionPass(StrEnum):
    """The attention kernels that read the KV cache.

    attention/gpu/dispatch.py says which sequences each one takes.
    """

    CONTEXT = auto()
    PREFIX = auto()
    DECODE = auto()


class Fusion(StrEnum):
    """Work that is fused into one kernel in steps of few tokens. Each has a `Crossover` in the tile file."""

    DECODE = "decode"  # RoPE, the KV write and the merge, within decode attention.
    GATE = "gate"  # A 16-bit GEMM with its activation, in place of cuBLAS.
    FLOAT32_RESULTS = "float32 results"  # A 16-bit GEMM that writes float32 logits, in place of cuBLAS.
    DEQUANTIZATION = "dequantization"  # A GEMM on quantized weights, in place of dequantizing for cuBLAS.


@dataclass(frozen=True)
class Target:
    """The GPU that launches are shaped for, and its tile sizes."""

    capability: int  # 90 is sm_90.
    num_sms: int
    name: str = ""  # As the driver gives it. A target with no name always takes the shipped tiles.
    allows_pdl: bool = True  # False if the start-up check has rejected programmatic dependent launch.

    @staticmethod
    def of(device: torch.device) -> "Target":
        if device.type == "cpu":  # The interpreter plays a small Ampere, so that tiny inputs are split too.
            return Target(capability=80, num_sms=4, name="Triton's interpreter")
        card = torch.cuda.get_device_properties(device)
        return Target(card.major * 10 + card.minor, card.multi_processor_count, card.name)

    @cached_property
    def tile_file(self) -> ChosenFile:
        return choose_file(self.capability, self.name)

    @cached_property
    def tiles(self) -> dict[str, Any]:
        """The tile file's entries, by name.

        Each Target has its own copy, where the tuner tries candidates.
        """
        return parse_tiles(self.tile_file.text)

    @property
    def generation(self) -> int:
        return self.capability // 10

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def uses_pdl(self) -> bool:
        """Whether a kernel may start before the previous one has ended. pdl.py has the rules."""
        return self.allows_pdl and self.generation >= HOPPER

    @property
    def enough_programs(self) -> int:
        """The number of thread blocks that fills the card. A launch with fewer leaves SMs idle."""
        return math.ceil(FULL_SHARE * self.num_sms)

    def fuses(self, fusion: Fusion, tokens: int) -> bool:
        """Whether a step of this many tokens takes the fused kernel."""
        most_tokens: int = self.tiles[f"fused {fusion}"].most_tokens
        return tokens <= most_tokens

    def attention_tile(
        self, attention_pass: AttentionPass, head_dim: int, dtype: torch.dtype, cache_dtype: torch.dtype
    ) -> AttentionTile:
        padded_head = max(64, next_power_of_2(head_dim))
        if torch.float32 in (dtype, cache_dtype):
            return FLOAT32_ATTENTION._replace(rows=16) if padded_head >= 256 else FLOAT32_ATTENTION
        tile: AttentionTile = self.tiles[f"attention {attention_pass}, head {padded_head}"]
        if cache_dtype != torch.float8_e4m3fn:
            return tile
        # Widening an fp8 cache takes registers: in any pass before sm_89, and for prompts on sm_120.
        is_context = attention_pass is AttentionPass.CONTEXT
        if not self.has_fp8 or (is_context and self.generation == SMALL_BLACKWELL):
            return tile._replace(span=max(16, tile.span // 2))
        if is_context and self.generation == BLACKWELL and padded_head <= 256:
            return tile._replace(stages=max(5, tile.stages))  # With fewer, K and V are not loaded ahead.
        return tile

    def gemv_size(self, format: WeightFormat) -> GemvSize:
        size: GemvSize = self.tiles[f"gemv {_kind_of(format)}"]
        return size

    def matmul_tiles(self, tokens: int, dtype: torch.dtype, format: WeightFormat) -> list[MatmulTile]:
        """Return the GEMM tile for this many tokens of type `dtype`, followed by the smaller ones."""
        if dtype == torch.float32 or format.codes == "float32":
            return [FLOAT32_MATMUL]
        has_fp8_inputs = dtype == torch.float8_e4m3fn
        kind = "fp8 inputs" if has_fp8_inputs else _kind_of(format)
        tiles: list[MatmulTile] = []
        # With group scales, each step's product needs an accumulator too, so the largest tile is left out.
        for size in FP8_TOKENS if has_fp8_inputs and not format.group else PAIR_TILES:
            tiles.insert(0, self.tiles[f"matmul {kind}, {size} tokens"])
            if tokens <= size:
                break
        # GGUF's further planes of codes, scales and mins would spill under a limit that suits plain 4 bits.
        if format.bits < 8 and (format.high_bits or format.block or format.offsets == "mins"):
            tiles = [it._replace(registers=255) if it.registers and it.warps <= 8 else it for it in tiles]
        if has_fp8_inputs and format.group:
            max_rows = 64 if self.generation == BLACKWELL else 128  # With more, registers spill.
            tiles = [tile._replace(depth=format.group, rows=min(tile.rows, max_rows)) for tile in tiles]
        if _decodes_in_many_registers(format):
            tiles = [tile._replace(depth=max(32, tile.depth // 2)) for tile in tiles]
        if self.generation == HOPPER and not IS_INTERPRETED:
            return [tile._replace(has_wgmma=True) for tile in tiles]
        return tiles

    def splits(self, programs: int, most: int, per_sm: int = 2) -> int:
        """Return how many ways to split each thread block's work, so that an SM gets about `per_sm`."""
        to_fill = math.ceil(self.enough_programs / programs)
        return max(1, min(most, max(to_fill, per_sm * self.num_sms // programs)))

    def readable(self, tensor: Tensor) -> Tensor:
        """View an fp8 tensor as bytes if this card has no fp8 instructions.

        Triton refuses the type on such a card, so the kernels decode the bytes themselves.
        """
        as_bytes = tensor.dtype == torch.float8_e4m3fn and not self.has_fp8
        return tensor.view(torch.uint8) if as_bytes else tensor


def _decodes_in_many_registers(format: WeightFormat) -> bool:
    """Whether a GEMM would spill with a tile as deep as int4's, for its lookups or its many scales."""
    is_looked_up = format.table is not None and format.codes != "e2m1"
    return is_looked_up or (format.block > 0 and format.group == SMALLEST_GROUP)


def _kind_of(format: WeightFormat) -> str:
    """Formats whose codes are loaded alike share their tiles."""
    return "4 bits" if format.bits < 8 else f"{min(format.bits, 16)} bits"
