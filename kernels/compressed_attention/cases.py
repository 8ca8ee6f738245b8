"""Test cases for compressed attention, which check its cache writes and compressor with the attention."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tp_engine.kernels.attention.cases import AttentionCases, Span, page_tables
from tp_engine.kernels.cases.case import TOLERANCE, Case
from tp_engine.kernels.compressed_attention import reference
from tp_engine.kernels.compressed_attention.interface import (
    CompressedAttention,
    Compressor,
    HeadRotation,
    PagedRows,
)
from tp_engine.kernels.gemm.reference import as_stored
from tp_engine.kernels.norm.cases import EPS
from tp_engine.kernels.ops import torch_dtype


class CompressedLayer(NamedTuple):
    """The shape and options of the layer in a test case."""

    heads: int = 5
    head_dim: int = 36
    rotary_dim: int = 10
    window: int = 7
    ratio: int = 4  # 0 for a layer that has only its window.
    overlaps: bool = True
    top_k: int = 0  # If set, each token attends to this many entries, chosen at random.
    page_size: int = 8
    cache: str | None = None  # The caches' dtype, which is that of the activations unless given.


class CompressedAttentionCases(AttentionCases):
    """Builds the cases of compressed attention."""

    def rotate_heads(self, layer: CompressedLayer, tokens: int, is_inverse: bool = False) -> Case:
        """Turn heads back as attention's output is, or else norm and turn them as its keys are."""
        ops = self.start(tokens=tokens)
        rotation = self._rotation(layer, positions=2 * tokens)
        if is_inverse:
            rotation = HeadRotation(layer.head_dim, rotation.cos_sin, is_inverse=True)
        x = self.activations(tokens, layer.heads * layer.head_dim)
        positions = self.integers(range(0, 2 * tokens, 2))
        expected = reference.rotate_heads(x, positions, rotation)
        return self.in_place(lambda: ops.rotate_heads(x, positions, rotation, x), x, expected)

    def compressed_attention(self, layer: CompressedLayer, spans: Sequence[Span], padding: int = 0) -> Case:
        """Cache, compress and attend for each span's new tokens, in shuffled pages that were full of NaN."""
        longest = max(span.length for span in spans)
        tokens = sum(span.new for span in spans) + padding
        ops = self.start(
            tokens=tokens,
            sequences=len(spans) + padding,
            context=longest,
            shared_kv=frozenset({(layer.heads, layer.head_dim)}),
        )
        tables, pool_size = page_tables(spans, layer.page_size)
        ratio = layer.ratio or 1
        gates_width = (1 + layer.overlaps) * layer.head_dim
        compressor = Compressor(
            self.put(self.random(ratio, gates_width)), layer.overlaps, self._rotation(layer, longest)
        )
        attention = CompressedAttention(
            layer.window, layer.head_dim**-0.5, self.put(self.random(layer.heads) * 2 + 1)
        )
        widths = [layer.head_dim, 2 * gates_width]
        histories = [
            it.to(torch_dtype(layer.cache or self.dtype)) for it in self._histories(spans, sum(widths))
        ]
        pools = [
            (self.pages_of_nan(pool_size, (max(1, layer.page_size // each), width), layer.cache, 0), each)
            for width, each in ((widths[0], 1), (widths[1], 1), (layer.head_dim, ratio))
        ]

        def step(ranges: list[range], padding: int) -> tuple[list[PagedRows], Tensor]:
            batch = self.batch(ranges, tables, layer.page_size, padding)
            parts = [history[part.start : part.stop] for history, part in zip(histories, ranges, strict=True)]
            rows = self.blank(len(batch.slots), sum(widths))
            rows[: sum(map(len, parts))] = torch.cat(parts)
            return [PagedRows(pages, layer.page_size, each, batch) for pages, each in pools], rows

        def store(caches: list[PagedRows], rows: Tensor) -> None:
            ops.store_rows(rows[:, : widths[0]], caches[0])
            if layer.ratio:
                ops.store_rows(rows[:, widths[0] :], caches[1])
                ops.compress(caches[1], compressor, caches[2])

        if any(cached := [range(span.shared, span.cached) for span in spans]):
            store(*step(cached, 0))
        new = [range(span.cached, span.length) for span in spans]
        caches, rows = step(new, padding)
        places = [(sequence, position) for sequence, part in enumerate(new) for position in part]
        groups = [self._groups(layer, position) for _, position in places]
        chosen = self._chosen(groups, tokens, layer.top_k) if layer.top_k else None
        queries = self.activations(tokens, layer.heads * layer.head_dim)
        out = self.blank(*queries.shape)

        def run() -> None:
            store(caches, rows)
            ops.attend_to_entries(
                queries, attention, caches[0], caches[2] if layer.ratio else None, chosen, out
            )

        def expected() -> Tensor:
            entries = [_entries(it[:, widths[0] :], compressor if layer.ratio else None) for it in histories]
            results = []
            for query, (sequence, position), own in zip(queries, places, groups, strict=False):
                window = histories[sequence][max(0, position + 1 - layer.window) : position + 1, : widths[0]]
                seen = torch.cat([window.double(), entries[sequence][own, : widths[0]]])
                results.append(reference.attend(query, seen, attention))
            return torch.stack(results)

        # An entry on the edge between two 16-bit values may round the other way in float64.
        return Case(ops, run, out, expected, max(self.tolerance, TOLERANCE[layer.cache or self.dtype] / 4))

    def _chosen(self, groups: list[Tensor], tokens: int, top_k: int) -> Tensor:
        """Lay out each token's groups as an indexer does."""
        chosen = self.put(torch.full((tokens, top_k), -1, dtype=torch.int32))
        for token, own in enumerate(groups):
            chosen[token, : len(own)] = own
        return chosen

    def _histories(self, spans: Sequence[Span], width: int) -> list[Tensor]:
        return self.histories(spans, width, cache=None, cached_values=lambda rows, _: rows)

    def _rotation(self, layer: CompressedLayer, positions: int) -> HeadRotation:
        angles = self.random(positions, layer.rotary_dim // 2) * 3
        cos_sin = self.put(torch.cat([angles.cos(), angles.sin()], dim=1))
        return HeadRotation(layer.head_dim, cos_sin, EPS, self.put(self.random(layer.head_dim) / 4 + 1))

    def _groups(self, layer: CompressedLayer, position: int) -> Tensor:
        """The numbers of the entries that the token at this position attends to."""
        visible = (position + 1) // layer.ratio if layer.ratio else 0
        return self.random(visible).argsort()[: layer.top_k or visible]


def _entries(inputs: Tensor, compressor: Compressor | None) -> Tensor:
    """Return a whole sequence's entries, rounded to the type of its inputs as the cache rounds them."""
    if compressor is None or len(inputs) < len(compressor.position_bias):
        return inputs[:0].double()
    groups = range(len(inputs) // len(compressor.position_bias))
    entries = [
        reference.compress(inputs[reference.pooled_positions(it, compressor)], it, compressor)
        for it in groups
    ]
    return as_stored(torch.stack(entries), inputs.dtype)
