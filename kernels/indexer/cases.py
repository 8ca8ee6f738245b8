"""Test cases for the lightning indexer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tp_engine.kernels.attention.cases import AttentionCases, Span, page_tables
from tp_engine.kernels.cases.case import TOLERANCE, Case
from tp_engine.kernels.indexer import reference
from tp_engine.kernels.norm.cases import EPS
from tp_engine.kernels.ops import IndexKeys, IndexKeyWriter
from tp_engine.layers.indexer.spec import IndexerShape

ODD_INDEXER = IndexerShape(heads=5, head_dim=22, top_k=9)


@dataclass(frozen=True)
class IndexerLayer:
    """The shape and options of the indexer in a test case. Its keys are cached in the model's type."""

    shape: IndexerShape = ODD_INDEXER
    page_size: int = 4  # In tokens.
    page_gap: int = 0  # Unused elements after each page.
    context: int = 0  # The context length that the back end is sized for, if it exceeds the longest sequence.


class IndexerCases(AttentionCases):
    """Builds indexer cases, on shuffled pages that were filled with NaN."""

    def select_keys(self, layer: IndexerLayer, spans: Sequence[Span], padding: int = 0) -> Case:
        """Return a case that selects keys for each span's new tokens, and must match the reference exactly.

        The inputs are small integers, so no type rounds a score. Keys repeat, so there are many ties.
        """
        shape = layer.shape
        tokens = sum(span.new for span in spans) + padding
        ops = self.start(
            tokens=tokens,
            sequences=len(spans) + padding,
            context=max(layer.context, *(span.length for span in spans)),
            indexers=frozenset({shape}),
        )
        tables, pool_size = page_tables(spans, layer.page_size)
        entries_in_page = layer.page_size // shape.tokens_per_entry
        pages = self.pages_of_nan(
            pool_size, (entries_in_page, shape.head_dim), self.model_dtype, layer.page_gap
        )
        places = []
        for span, table in zip(spans, tables, strict=True):
            entries = torch.arange(span.length // shape.tokens_per_entry, device=ops.device)
            places.append(
                (self.integers(table).long()[entries // entries_in_page], entries % entries_in_page)
            )
            distinct = self._whole_numbers(1 + len(entries) // 3, shape.head_dim, largest=3)
            pages[places[-1]] = distinct[entries % len(distinct)].to(pages.dtype)
        queries = self.blank(tokens, shape.heads * shape.head_dim)
        queries.copy_(self._whole_numbers(tokens, queries.shape[1], largest=3))
        head_weights = self.blank(tokens, shape.heads).copy_(self._whole_numbers(tokens, shape.heads, 100))
        new = [range(span.cached, span.length) for span in spans]
        batch = self.batch(new, tables, layer.page_size, padding)
        out = ops.empty((tokens, shape.top_k), torch.int32).fill_(-2)

        def expected() -> Tensor:
            selected = torch.full(out.shape, -1.0, dtype=torch.float64, device=ops.device)
            for sequence, place in enumerate(places):
                own = batch.sequence_of == sequence
                visible = (batch.positions[own] + 1) // shape.tokens_per_entry
                picks = reference.select_keys(
                    queries[own], head_weights[own], pages[place], visible, shape.top_k
                )
                selected[own] = picks.double()
            return selected

        keys = IndexKeys(pages, shape.tokens_per_entry)
        return Case(
            ops, partial(ops.select_keys, queries, head_weights, batch, keys, out), out, expected, 0.0
        )

    def store_index_keys(
        self,
        layer: IndexerLayer,
        spans: Sequence[Span],
        rotary_dim: int,
        rope_interleave: bool,
        padding: int = 0,
    ) -> Case:
        """Return a case whose rows hold each token's rotated queries, and then the key in its slot."""
        shape = layer.shape
        tokens = sum(span.new for span in spans)
        longest = max(span.length for span in spans)
        ops = self.start(tokens=tokens + padding, sequences=len(spans) + padding, context=longest)
        tables, pool_size = page_tables(spans, layer.page_size)
        new = [range(span.cached, span.length) for span in spans]
        batch = self.batch(new, tables, layer.page_size, padding)
        writer = IndexKeyWriter(
            pages=self.pages_of_nan(
                pool_size, (layer.page_size, shape.head_dim), self.model_dtype, layer.page_gap
            ),
            norm=self.put(self.random(shape.head_dim) / 4 + 1),
            norm_bias=self.put(self.random(shape.head_dim) / 2),
            norm_eps=EPS,
            rope_interleave=rope_interleave,
        )
        angles = self.random(longest, rotary_dim // 2) * 3
        cos_sin = self.put(torch.cat([angles.cos(), angles.sin()], dim=1))
        widths = [shape.heads * shape.head_dim, shape.head_dim]
        given = self.activations(tokens + padding, sum(widths)).add_(0.5)  # LayerNorm removes this mean.
        out = self.blank(*given.shape)
        queries, keys = out.split_with_sizes(widths, dim=1)
        slots = batch.slots[:tokens].long()

        def run() -> None:
            out.copy_(given)
            ops.store_index_keys(queries, keys, cos_sin, batch, writer)
            keys[:tokens] = writer.pages[slots // layer.page_size, slots % layer.page_size]

        def expected() -> Tensor:
            own_queries, own_keys = given[:tokens].split_with_sizes(widths, dim=1)
            own_angles = cos_sin[batch.positions[:tokens].long()]
            return torch.cat(reference.store_index_keys(own_queries, own_keys, own_angles, writer), dim=1)

        return Case(ops, run, out, expected, TOLERANCE[self.model_dtype])

    def _whole_numbers(self, rows: int, columns: int, largest: int) -> Tensor:
        return (self.random(rows, columns) * largest / 2).round().clamp(-largest, largest)
