"""What the engines race on, and the figure that the hardware allows for it."""

import re
import zlib
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tp_engine.benchmarks.bench.datasets import synthesize
from tp_engine.config import check_number
from tp_engine.declarations.architecture import Architecture
from tp_engine.declarations.model import ModelSpec
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import Role, Weight
from tp_engine.errors import InputError
from tp_engine.layers.specs import DeltaNetSpec
from tp_engine.quantization.formats import ITEM_BYTES, total_bytes

Prompts = list[list[int]]
UNITS = {
    "output": "tokens/s",
    "total": "input and output tokens/s",
    "decode": "tokens/s",
    "prefill": "prompt tokens/s",
    "turn": "milliseconds",
    "launch": "seconds",
}
MAX_SEQUENCES = 4096
COUNT = r"([1-9][0-9]{0,6})"
SIZES = re.compile(rf"{COUNT}x(?:{COUNT}\+)?{COUNT}/{COUNT}")


@dataclass(frozen=True)
class Workload:
    """Its kind says what is timed.

    output   output tokens a second, the prompts' time included
    total    input and output tokens a second, as some published figures count them
    prefill  prompt tokens a second
    decode   output tokens a second, with the prompts already in the prefix cache
    turn     milliseconds for the request, with its prefix already in the prefix cache
    launch   seconds from starting Python to the first token
    """

    name: str
    sequences: int
    input_len: int  # Each prompt's own tokens, which follow the prefix.
    output_len: int
    target: str = ""
    prefix_len: int = 0
    kind: Literal["output", "total", "prefill", "decode", "turn", "launch"] = "output"

    def __str__(self) -> str:
        common = f"{self.prefix_len} common + " if self.prefix_len else ""
        return f"{self.name}: {self.sequences} x ({common}{self.input_len} in, {self.output_len} out)"

    def resized(self, sizes: str) -> "Workload":
        """As in 8x96/32, or 8x512+16/32 with a common prefix."""
        found = SIZES.fullmatch(sizes)
        if not found:
            raise InputError(
                f"{sizes!r} is not the sizes of a workload. Write SEQUENCESxINPUT/OUTPUT, such as 8x96/32, "
                "or 8x512+16/32 for 512 common tokens before each input."
            )
        sequences, prefix_len, input_len, output_len = map(int, found.groups(default="0"))
        check_number("sequences", sequences, 1, MAX_SEQUENCES, whole=True)
        return replace(
            self, sequences=sequences, prefix_len=prefix_len, input_len=input_len, output_len=output_len
        )

    def shrunk(self) -> "Workload":
        return replace(
            self,
            sequences=min(self.sequences, 4),
            input_len=min(self.input_len, 16),
            output_len=min(self.output_len, 4),
            prefix_len=min(self.prefix_len, 128),
        )

    def prompts(self, spec: ModelSpec, draw: int) -> Prompts:
        """The same for every engine. Other draws and other workloads share no prefix with these."""
        rng = np.random.default_rng([zlib.crc32(str(self).encode()), draw])
        lengths = [(self.input_len, self.output_len)] * self.sequences
        samples = synthesize(
            rng, spec.arch.vocab_size, lengths, prefix_len=self.prefix_len, avoid=spec.eos_ids
        )
        return [sample.prompt for sample in samples if isinstance(sample.prompt, list)]

    def figure(self, seconds: float) -> float:
        if self.kind == "launch":
            return seconds
        if self.kind == "turn":
            return 1e3 * seconds
        counted = {"prefill": self.input_len, "total": self.input_len + self.output_len}
        return self.sequences * counted.get(self.kind, self.output_len) / seconds

    def limit(
        self,
        spec: ModelSpec,
        kv_dtype: str,
        bandwidth: float,
        matmul_rate: float,
        fp8_rate: float | None = None,
    ) -> float:
        """The figure if reading and arithmetic overlapped fully, and a common prefix were handled once.

        With an `fp8_rate`, each fp8 matrix is multiplied at that rate, and so is an fp8 KV cache.
        """

        def seconds(flops: float, codes: str) -> float:
            return flops / (fp8_rate if fp8_rate and codes == "fp8" else matmul_rate)

        read_bytes = self._weight_bytes(_multiplied(spec)) + self._kv_bytes(spec.arch, kv_dtype)
        arithmetic = sum(seconds(self._flops_of(weight), weight.format.codes) for weight in _multiplied(spec))
        arithmetic += seconds(self._attention_flops(spec.arch), kv_dtype)
        return self.figure(max(arithmetic, read_bytes / bandwidth))

    def matmul_flops(self, spec: ModelSpec) -> float:
        """Of the products with weights. Attention is not among them."""
        return sum(self._flops_of(weight) for weight in _multiplied(spec))

    def _flops_of(self, weight: Weight) -> float:
        """The head multiplies only the tokens that are sampled from, and an expert only its own."""
        if weight.layer is None and weight.role is not Role.HEAD:
            return 0.0
        tokens = self.sequences * self.output_len if weight.layer is None else self._computed_tokens
        active = weight.count * weight.sparsity.share_read(tokens=1)
        return 2 * tokens * active * weight.rows * len(weight.stored_columns)

    @property
    def _prompt_len(self) -> int:
        return self.prefix_len + self.input_len

    @property
    def _decode_steps(self) -> int:
        return self.output_len - 1  # The prompt's own forward gives the first token.

    @property
    def _common_positions(self) -> range:
        """Those that are computed once for all the sequences."""
        return range(0 if self.kind in ("decode", "turn") else self.prefix_len)

    @property
    def _own_positions(self) -> range:
        """Those that are computed for each sequence."""
        first = self._prompt_len - 1 if self.kind == "decode" else self.prefix_len
        return range(first, self._prompt_len + self._decode_steps)

    @property
    def _computed_tokens(self) -> int:
        return len(self._common_positions) + self.sequences * len(self._own_positions)

    def _weight_bytes(self, weights: list[Weight]) -> float:
        """One step takes all the prompts. A step reads only the experts that its tokens choose."""
        prompt_tokens = self._computed_tokens - self.sequences * self._decode_steps
        total = 0.0
        for weight in weights:
            reads = weight.sparsity.share_read(prompt_tokens)
            reads += self._decode_steps * weight.sparsity.share_read(self.sequences)
            total += reads * weight.count * total_bytes(weight.tensors())
        return total

    def _kv_bytes(self, arch: Architecture, kv_dtype: str) -> int:
        # A turn must also read its cached context once, as if its last token were decoded.
        decoded = range(self._prompt_len - (self.kind == "turn"), self._own_positions.stop)
        saved_by_sharing = (self.sequences - 1) * self._decode_steps * self.prefix_len
        total = 0
        for layer in arch.attentions:
            positions = max(0, self.sequences * _attended(layer.window, decoded) - saved_by_sharing)
            total += positions * 2 * layer.kv_heads * layer.head_dim * ITEM_BYTES[kv_dtype]
        for recurrent in arch.recurrent_layers:  # Each step reads a sequence's state, and writes it.
            state_bytes = recurrent.state_elements * ITEM_BYTES["float32"]
            total += 2 * self.sequences * self._decode_steps * state_bytes
        for latent in arch.mla_layers:
            positions = max(0, self.sequences * _attended(0, decoded) - saved_by_sharing)
            total += positions * latent.cached_dim * ITEM_BYTES[kv_dtype]
        return total

    def _attention_flops(self, arch: Architecture) -> int:
        total = 0
        for layer in arch.attentions:
            total += 4 * self._pairs(layer.window) * layer.heads * layer.head_dim
        for latent in arch.mla_layers:  # In the expanded form, which takes the fewest.
            key_and_value = latent.qk_nope_head_dim + latent.qk_rope_head_dim + latent.value_dim
            total += 2 * self._pairs(0) * latent.heads * key_and_value
        for recurrent in arch.recurrent_layers:  # A key adds to the state, and a query reads it.
            products = 3 if isinstance(recurrent, DeltaNetSpec) else 2  # In a delta net the key reads it too.
            total += 2 * products * self._computed_tokens * recurrent.state_elements
        return total

    def _pairs(self, window: int) -> int:
        """Of a query and a key that it sees, in one head."""
        common = _attended(window, self._common_positions)
        return common + self.sequences * _attended(window, self._own_positions)


def _multiplied(spec: ModelSpec) -> list[Weight]:
    return [
        weight
        for weight in Shard(spec.arch, spec.precision).weights
        if weight.role not in (Role.LOOKUP, Role.TOWER)
    ]


def _attended(window: int, positions: range) -> int:
    """How many keys the tokens at `positions` see in one layer, added up."""
    seen = np.arange(positions.start, positions.stop) + 1
    return int(np.minimum(seen, window or positions.stop).sum())
