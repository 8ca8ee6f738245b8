"""Test cases for paged attention, which compare a back end with the float64 reference.

Each covers RoPE, the KV write and attention together, because the layout within a page is private to the back
end.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from tp_engine.kernels.attention import reference
from tp_engine.kernels.cases.case import TOLERANCE, Case, Inputs
from tp_engine.kernels.gemm import reference as gemm_reference
from tp_engine.kernels.norm.cases import EPS
from tp_engine.kernels.ops import Attention, Batch, Ops, torch_dtype

EDGE_SLACK = 3e-7  # A few roundings of float32.

# Maps tokens [tokens, width] and the first one's position to what they store, unrounded: [tokens, values].
CachedValues = Callable[[Tensor, int], Tensor]


class Span(NamedTuple):
    """One sequence of an attention case: how many tokens it has cached, and how many are new in the step."""

    cached: int
    new: int
    shared: int = 0  # The length of the prefix that it shares with the sequence before, in whole pages.

    @property
    def length(self) -> int:
        return self.cached + self.new


@dataclass(frozen=True)
class Layer:
    """The shape and the options of an attention case."""

    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 16
    page_size: int = 4
    cache: str | None = None  # The KV cache's type, which defaults to that of the activations.
    rotary_dim: int | None = None
    window: int = 0
    is_causal: bool = True
    softcap: float = 0.0
    qk_norm: bool = False
    normalizes_values: bool = False
    sinks: bool = False
    writes_cache: bool = True  # If not, a layer that is otherwise the same writes the pages first.
    frees_pages: bool = True  # Whether pages behind the sliding window are replaced by page 0.
    page_gap: int = 0  # Unused elements after each page.
    has_kv_scales: bool = False
    scale: float | None = None  # The softmax scale, which defaults to head_dim ** -0.5.

    @property
    def query_gain(self) -> float:
        """The factor on the queries that keeps scores near 1 under any scale, as in a trained model."""
        return 1.0 if self.scale is None else self.head_dim**-0.5 / self.scale


@dataclass(frozen=True)
class AttentionCase(Case):
    """A `Case` that also exposes the arguments of its call, for tests that change them."""

    batch: Batch
    attention: Attention
    queries: Tensor


class AttentionCases(Inputs):
    """Builds attention cases: paged KV caches, and the batches that read them."""

    def attention(
        self,
        layer: Layer,
        spans: Sequence[Span],
        padding: int = 0,
        with_rope: bool = False,
        max_query: int = 0,
    ) -> AttentionCase:
        """Build a case that attends over a cache of shuffled pages, whose unwritten slots hold NaN.

        The cached tokens are written first, and then the step's. The batch gets `padding` padding tokens and
        as many padding sequences. With `with_rope`, the step's RoPE and KV write are part of the case's run.
        A `max_query` overstates the longest query, as a padded step does.
        """
        longest = max(span.length for span in spans)
        ops = self.start(
            tokens=sum(span.length for span in spans) + padding,
            sequences=len(spans) + padding,
            context=max(2048, longest),
            heads=layer.heads,
            kv_heads=layer.kv_heads,
            head_dim=layer.head_dim,
        )
        tables, pool_size = page_tables(spans, layer.page_size)
        attention = self.empty_layer(layer, pool_size)
        angles = self.random(longest, (layer.rotary_dim or layer.head_dim) // 2) * 3
        cos_sin = self.put(torch.cat([angles.cos(), angles.sin()], dim=1))
        query_width = layer.heads * layer.head_dim
        histories = self._qkv_histories(layer, spans, partial(_cached_values, cos_sin, attention))

        def qkv_of(batch: Batch, ranges: list[range], attention: Attention) -> Tensor:
            """The batch's qkv, which holds these positions of each sequence."""
            parts = [history[part.start : part.stop] for history, part in zip(histories, ranges, strict=True)]
            rows = torch.cat(parts) if attention.writes_cache else torch.cat(parts)[:, :query_width]
            qkv = self.blank(len(batch.slots), rows.shape[1])
            qkv[: len(rows)] = rows
            return qkv

        def store(ranges: list[range]) -> None:
            batch = self.batch(ranges, tables, layer.page_size)
            ops.rope_and_store(qkv_of(batch, ranges, attention), cos_sin, batch, attention)

        cached = [range(span.shared, span.cached) for span in spans]
        if any(cached):
            store(cached)
        _free_pages_behind_the_window(layer, spans, tables)
        new = [range(span.cached, span.length) for span in spans]
        batch = self.batch(new, tables, layer.page_size, padding, max_query)
        if not layer.writes_cache:
            store(new)
            attention = replace(attention, writes_cache=False)
        unrotated = qkv_of(batch, new, attention)
        qkv = qkv_of(batch, new, attention)
        queries = qkv[:, :query_width]
        if not with_rope:
            ops.rope_and_store(qkv, cos_sin, batch, attention)
        out = self.blank(*queries.shape)
        ops.prepare(batch, attention)

        # A key on the edge between two 16-bit values may round the other way in float64.
        tolerance = max(self.tolerance, TOLERANCE.get(layer.cache or self.dtype, 0.0) / 4)

        def rope_and_attend() -> None:
            qkv.copy_(unrotated)
            ops.rope_and_attend(qkv, cos_sin, batch.positions, batch, attention, out)

        run = rope_and_attend if with_rope else partial(ops.attend, queries, batch, attention, out)
        expected = partial(_expected, ops, spans, histories, cos_sin, attention)
        return AttentionCase(ops, run, out, expected, tolerance, batch, attention, queries)

    def batch(
        self,
        ranges: list[range],
        tables: list[list[int]],
        page_size: int,
        padding: int = 0,
        max_query: int = 0,
    ) -> Batch:
        """Build the batch in which each sequence computes the positions in its range."""
        tokens = [(sequence, position) for sequence, part in enumerate(ranges) for position in part]
        slots = [tables[sequence][at // page_size] * page_size + at % page_size for sequence, at in tokens]
        return Batch(
            token_ids=self.integers([0] * (len(tokens) + padding)),
            positions=self.integers([position for _, position in tokens] + [0] * padding),
            slots=self.integers(slots + [-1] * padding),
            sequence_of=self.integers([sequence for sequence, _ in tokens] + [-1] * padding),
            query_starts=self.integers([0, *accumulate(map(len, ranges))] + [len(tokens)] * padding),
            context_lens=self.integers([part.stop for part in ranges] + [0] * padding),
            page_starts=self.integers([0, *accumulate(map(len, tables[:-1]))] + [0] * padding),
            pages=self.integers([page for table in tables for page in table]),
            max_query=max(max_query, *map(len, ranges)),
        )

    def empty_layer(self, layer: Layer, pages: int) -> Attention:
        """Build a layer's `Attention`, with a KV cache that is filled with NaN."""
        page_shape = (layer.kv_heads, layer.page_size, layer.head_dim)
        pool = partial(self.pages_of_nan, pages, page_shape, layer.cache, layer.page_gap)

        def head_norm(gain: float) -> Tensor | None:
            return self.put((self.random(layer.head_dim) / 4 + 1) * gain) if layer.qk_norm else None

        def kv_scales() -> Tensor | None:
            return self.put(self.kv_scales(layer.kv_heads, layer.head_dim)) if layer.has_kv_scales else None

        return Attention(
            keys=pool(),
            values=pool(),
            heads=layer.heads,
            scale=layer.scale or layer.head_dim**-0.5,
            window=layer.window,
            is_causal=layer.is_causal,
            softcap=layer.softcap,
            q_norm=head_norm(layer.query_gain),
            k_norm=head_norm(1.0),
            norm_eps=EPS,
            normalizes_values=layer.normalizes_values,
            sinks=self.put(self.random(layer.heads) * 2 + 1) if layer.sinks else None,
            key_scales=kv_scales(),
            value_scales=kv_scales(),
        )

    def kv_scales(self, *shape: int) -> Tensor:
        """Random KV scales: powers of two from 1/32 to 1/2, under which normal noise fits an fp8 cache.

        Dividing by a power of two is exact, so a kernel and the reference round the same numbers.
        """
        return torch.exp2((self.random(*shape) - 3).round().clamp(-5, -1))

    def pages_of_nan(self, pages: int, page_shape: tuple[int, ...], dtype: str | None, gap: int) -> Tensor:
        """Allocate a pool of pages filled with NaN, with `gap` unused elements after each page."""
        page_items = math.prod(page_shape)
        whole = self.ops.empty((pages, page_items + gap), torch_dtype(dtype or self.dtype))
        whole.view(torch.uint8).fill_(0xFF)  # NaN in every type.
        return whole[:, :page_items].view(pages, *page_shape)

    def _qkv_histories(
        self, layer: Layer, spans: Sequence[Span], cached_values: CachedValues
    ) -> list[Tensor]:
        width = (layer.heads + 2 * layer.kv_heads) * layer.head_dim
        histories = self.histories(spans, width, layer.cache, cached_values)
        if not layer.qk_norm:  # Otherwise the norm's weight has the gain.
            for history in histories:
                history[:, : layer.heads * layer.head_dim] *= layer.query_gain
        return histories

    def histories(
        self, spans: Sequence[Span], width: int, cache: str | None, cached_values: CachedValues
    ) -> list[Tensor]:
        """Draw each sequence's queries, keys and values before RoPE, as [length, width].

        `cached_values` gives what a token will store. With an fp8 `cache`, a token that would store a number
        on the rounding boundary between two fp8 values is drawn again, since float32 and float64 may round it
        differently.
        """
        histories: list[Tensor] = []
        for span in spans:
            own = self.random(span.length - span.shared, width).to(torch_dtype(self.dtype))
            while cache == "fp8" and (again := _on_an_edge(cached_values(own, span.shared), own.dtype)).any():
                own[again] = self.random(int(again.sum()), width).to(own.dtype)
            histories.append(torch.cat([histories[-1][: span.shared], own]) if span.shared else own)
        return histories


def _cached_values(cos_sin: Tensor, attention: Attention, qkv: Tensor, first_position: int) -> Tensor:
    """The keys and values that these tokens will store, before they are rounded to the cache's type."""
    _, keys, values = reference.rope(
        qkv, cos_sin[first_position:][: len(qkv)], reference.unrounded(attention)
    )
    if attention.key_scales is not None and attention.value_scales is not None:
        keys, values = keys / attention.key_scales, values / attention.value_scales
    return torch.cat([keys, values], dim=1).flatten(1)


def _on_an_edge(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Which tokens have a value on an fp8 rounding boundary, as [tokens] bool.

    A value that is exact in the activations' type does not count, since both sides round it alike.
    """
    slack = EDGE_SLACK * (values.abs() + values.std())
    below, above = (gemm_reference.as_stored(values + it, torch.float8_e4m3fn) for it in (-slack, slack))
    return ((below != above) & (values.to(dtype) != values)).any(dim=1)


def _expected(
    ops: Ops, spans: Sequence[Span], histories: list[Tensor], cos_sin: Tensor, attention: Attention
) -> Tensor:
    is_int16 = hasattr(ops, "holds_int16") and ops.holds_int16(attention)  # Only a CPU has the method.
    attend = reference.rope_and_attend_in_int16 if is_int16 else reference.rope_and_attend
    pairs = zip(spans, histories, strict=True)
    return torch.cat([attend(qkv, cos_sin[: len(qkv)], attention, span.cached) for span, qkv in pairs])


def _free_pages_behind_the_window(layer: Layer, spans: Sequence[Span], tables: list[list[int]]) -> None:
    if not (layer.window and layer.frees_pages):
        return
    for span, table in zip(spans, tables, strict=True):
        behind = max(0, span.cached - layer.window + 1) // layer.page_size
        table[:behind] = [0] * behind


def page_tables(spans: Sequence[Span], page_size: int) -> tuple[list[list[int]], int]:
    """Make each sequence's block table, and return them with the pool's size. Page 0 is left unused."""
    needs = [-(-(span.length - span.shared) // page_size) for span in spans]
    free = (torch.randperm(sum(needs), generator=torch.Generator().manual_seed(0)) + 1).tolist()
    tables: list[list[int]] = []
    for span, need in zip(spans, needs, strict=True):
        common = tables[-1][: span.shared // page_size] if span.shared else []
        tables.append(common + [free.pop() for _ in range(need)])
    return tables, sum(needs) + 1
