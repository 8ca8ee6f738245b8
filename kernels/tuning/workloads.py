"""The tuner's workloads: for each entry of a tile file, the cases that it is timed on and checked on."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from tp_engine.kernels.attention.cases import Layer, Span
from tp_engine.kernels.cases.case import Case
from tp_engine.kernels.cases.standard import Cases
from tp_engine.kernels.gemm.cases import GROUPED_FORMATS
from tp_engine.kernels.implementations import BLOCK_SCALED_MM, SCALED_MM, Selection
from tp_engine.kernels.moe.cases import Mixture
from tp_engine.kernels.runtime.gpu.backend import TritonOps
from tp_engine.kernels.runtime.gpu.target import Target
from tp_engine.kernels.runtime.gpu.tiles import CROSSOVERS

Builders = list[Callable[[], Case]]
# In case time runs out, what takes most of a common model's step comes first.
PRIORITIES = ("head 128", "gemv", "fp8", "4 bits", "fused", "matmul", "head 64", "head")


class Sizes(NamedTuple):
    """The model and the batches that entries are timed at."""

    dtype: str
    hidden: int
    mlp: int
    vocab: int
    kv_heads: int
    context: int
    sequences: int
    experts: Mixture
    most_cases: int | None  # A limit on each list of cases, and on the candidates in a round.


# The sizes of Llama-3.1-8B, with a quarter of Qwen3-30B-A3B's experts.
FULL = Sizes("bfloat16", 4096, 14336, 32064, 8, 2048, 64, Mixture("", 32, 8, 2048, 768), most_cases=None)
TINY = Sizes("float16", 256, 64, 100, 1, 64, 2, Mixture("", 2, 1, 256, 32), most_cases=2)


class Workload(NamedTuple):
    """The cases of one entry."""

    timed: Builders
    checked: Builders  # Other formats and options, which share the entry.


class Workloads:
    """Builds the cases of each entry.

    Every case's back end reads `target.tiles`, so a case that is built once can run each candidate.
    """

    def __init__(self, device: torch.device, target: Target, sizes: Sizes) -> None:
        self.target = target
        self.sizes = sizes
        # torch's fp8 GEMMs would be preferred to the kernels whose tiles are being timed.
        selection = Selection({it.name: "has no tiles to tune" for it in (SCALED_MM, BLOCK_SCALED_MM)})
        self.cases = Cases(
            partial(TritonOps, device, target=target, selection=selection), sizes.dtype, margin=0
        )

    def names(self) -> list[str]:
        """Return the entries' names, the most important first."""

        def priority(name: str) -> int:
            return next(place for place, words in enumerate(PRIORITIES) if words in name)

        return sorted(self.target.tiles, key=priority)

    def of(self, name: str) -> Workload:
        if match := re.fullmatch(r"attention (\w+), head (\d+)", name):
            workload = self._attention(match[1], head_dim=int(match[2]))
        elif match := re.fullmatch(r"gemv (.*)", name):
            workload = self._matmul(match[1], tokens=1)
        elif match := re.fullmatch(r"matmul (.*), (\d+) tokens", name):
            workload = self._matmul(match[1], tokens=int(match[2]))
        else:
            sizes_in_question = CROSSOVERS[name][1:]
            workload = Workload([self._either_side(name, tokens) for tokens in sizes_in_question], [])
        return Workload(*(builders[: self.sizes.most_cases] for builders in workload))

    def _layer(self, head_dim: int) -> Layer:
        # Models with larger heads have fewer of them.
        kv_heads = max(1, self.sizes.kv_heads * 128 // max(128, head_dim))
        return Layer(heads=4 * kv_heads, kv_heads=kv_heads, head_dim=head_dim, page_size=16)

    def _prepared_attention(self, layer: Layer, spans: list[Span]) -> Case:
        """Build an attention case that prepares its batch in each run, since splits depend on the tile."""
        case = self.cases.attention(layer, spans, with_rope=True)

        def run() -> None:
            case.ops.prepare(case.batch, case.attention)
            case.run()

        return replace(case, run=run)

    def _attention(self, attention_pass: str, head_dim: int) -> Workload:
        context = self.sizes.context
        sequences = self.sizes.sequences
        layer = self._layer(head_dim)
        attention = self._prepared_attention

        def sharing(count: int, new: int = 1) -> list[Span]:
            return [Span(context + 15, new), *[Span(context + 15, new, shared=context)] * (count - 1)]

        if attention_pass == "context":
            timed = [[Span(0, 2 * context)], [Span(context, context // 8)] * 4, [Span(4 * context, 32)]]
            steps = [[Span(70, 200)]]
        elif attention_pass == "prefix":
            timed = [sharing(4 * sequences), sharing(max(8, sequences // 2))]
            steps = [sharing(32), sharing(32, new=2)]
        else:
            timed = [
                [Span(4 * context, 1)],
                *([Span(context, 1)] * count for count in (max(2, sequences // 4), sequences)),
            ]
            steps = [[Span(context, new)] for new in (1, 2, 8)]
        variants = [
            replace(layer, cache="fp8"),
            replace(layer, heads=8 * layer.kv_heads, window=context, softcap=30.0, sinks=True, qk_norm=True),
        ]
        return Workload(
            timed=[partial(attention, layer, spans) for spans in timed],
            checked=[partial(attention, variant, spans) for variant in variants for spans in steps],
        )

    def _matmul(self, kind: str, tokens: int) -> Workload:
        sizes = self.sizes
        linear = self.cases.linear
        format, *others = self._formats_of(kind)
        if kind == "fp8 inputs" and tokens == 256:  # A smaller step would take a smaller tile.
            tokens = 2048

        def experts(format: str) -> Callable[[], Case]:
            """Build an MoE step in which an expert's even share of the routed tokens is half a tile."""
            mixture = replace(sizes.experts, format=format)
            step = 1 if tokens == 1 else tokens // 2 * mixture.experts // mixture.top_k
            return partial(self.cases.experts, mixture, step)

        timed: Builders = [
            partial(linear, format, tokens, 2 * sizes.mlp, sizes.hidden, "silu"),
            experts(format),
            partial(linear, format, tokens, sizes.hidden, sizes.mlp),
            partial(linear, format, tokens, sizes.hidden // 4, sizes.hidden),
        ]
        checked: Builders = [partial(linear, format, tokens, sizes.vocab, sizes.hidden, logits=True)]
        for other in others:
            checked += [
                partial(linear, other, tokens, 2 * sizes.hidden, sizes.hidden, bias=True),
                experts(other),
            ]
        return Workload(timed, checked)

    def _formats_of(self, kind: str) -> list[str]:
        """Return the formats that share a kind of entry. The one to time comes first."""
        grouped = {name: format.bits for name, format in GROUPED_FORMATS.items() if not format.indexed_groups}
        return {
            "16 bits": [self.sizes.dtype],
            "8 bits": ["int8", "fp8", *(name for name, bits in grouped.items() if bits == 8)],
            "4 bits": ["int4", *(name for name, bits in grouped.items() if bits < 8)],
            "fp8 inputs": ["fp8", "fp8-block"],
        }[kind]

    def _either_side(self, name: str, tokens: int) -> Callable[[], Case]:
        """Return the case of a step that this crossover decides whether to fuse."""
        sizes = self.sizes
        linear = self.cases.linear
        decoding = [Span(sizes.context // 4, 1)] * tokens
        builders: dict[str, Callable[[], Case]] = {
            "fused decode": partial(self._prepared_attention, self._layer(128), decoding),
            "fused gate": partial(linear, sizes.dtype, tokens, 2 * sizes.mlp, sizes.hidden, "silu"),
            "fused float32 results": partial(
                linear, sizes.dtype, tokens, sizes.vocab, sizes.hidden, logits=True
            ),
            "fused dequantization": partial(linear, "int4", tokens, 2 * sizes.mlp, sizes.hidden, "silu"),
        }
        return builders[name]
