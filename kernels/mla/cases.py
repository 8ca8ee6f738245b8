"""Test cases for MLA, which check the cache write together with the absorbed and decompressed forms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from tp_engine.kernels.attention.cases import AttentionCases, Span, page_tables
from tp_engine.kernels.cases.case import TOLERANCE, Case
from tp_engine.kernels.gemm.cases import INT16_TOLERANCE
from tp_engine.kernels.mla import reference
from tp_engine.kernels.norm.cases import EPS
from tp_engine.kernels.ops import MLA, Batch, Matrix, torch_dtype
from tp_engine.kernels.sizes import MatrixShape, MLAShape
from tp_engine.quantization.formats import FORMATS

ODD_SHAPE = MLAShape(heads=5, kv_lora_rank=44, qk_nope_head_dim=18, qk_rope_head_dim=10, value_dim=13)


@dataclass(frozen=True)
class MLALayer:
    """The shape and options of the MLA layer in a test case."""

    shape: MLAShape = ODD_SHAPE
    page_size: int = 4
    cache: str | None = None  # The KV cache's dtype, which is that of the activations unless given.
    rope_interleave: bool = True
    page_gap: int = 0  # Unused elements after each page.
    context: int = 0  # The context length that the back end is sized for, if it exceeds the longest sequence.
    has_kv_scales: bool = False
    scale: float | None = None  # The softmax scale, which is query_dim ** -0.5 unless given.
    top_k: int = 0  # If set, each token attends to this many random positions.


class MLACases(AttentionCases):
    """Builds MLA cases: paged caches of latents, and the steps that attend to them."""

    def latent_attention(self, layer: MLALayer, spans: Sequence[Span], padding: int = 0) -> Case:
        """Return a case that runs attention for each span's new tokens.

        The cached tokens and then the new ones are written beforehand, into shuffled pages that were filled
        with NaN.
        """
        shape = layer.shape
        longest = max(span.length for span in spans)
        format = FORMATS[self.model_dtype]
        key_shape = MatrixShape(format, shape.kv_lora_rank, shape.qk_nope_head_dim)
        value_shape = MatrixShape(format, shape.value_dim, shape.kv_lora_rank)
        ops = self.start(
            tokens=sum(span.new for span in spans) + padding,
            sequences=len(spans) + padding,
            context=max(layer.context, longest),
            matrices=frozenset({key_shape, value_shape}),
            latents=frozenset({shape}),
            is_mla_sparse=layer.top_k > 0,
        )
        tables, pool_size = page_tables(spans, layer.page_size)
        key_weights = self._head_weights(shape.heads, key_shape)
        value_weights = self._head_weights(shape.heads, value_shape)
        attention = MLA(
            pages=self.pages_of_nan(
                pool_size, (layer.page_size, shape.cached_dim), layer.cache, layer.page_gap
            ),
            key_weights=self._stack(key_weights),
            value_weights=self._stack(value_weights),
            norm=self.put(self.random(shape.kv_lora_rank) / 4 + 1),
            norm_eps=EPS,
            scale=layer.scale or shape.query_dim**-0.5,
            rope_interleave=layer.rope_interleave,
            cache_scales=self._cache_scales(layer) if layer.has_kv_scales else None,
        )
        angles = self.random(longest, shape.qk_rope_head_dim // 2) * 3
        cos_sin = self.put(torch.cat([angles.cos(), angles.sin()], dim=1))
        widths = [shape.heads * shape.query_dim, shape.cached_dim]
        histories = self.histories(
            spans, sum(widths), layer.cache, partial(_cached_values, cos_sin, attention)
        )
        for history in histories:  # The scores stay near unit size, as a trained model's are.
            history[:, : widths[0]] *= shape.query_dim**-0.5 / attention.scale

        def store(batch: Batch, ranges: list[range]) -> Tensor:
            """Call `store_latents` on these positions of each sequence, and return the queries."""
            parts = [history[part.start : part.stop] for history, part in zip(histories, ranges, strict=True)]
            rows = self.blank(len(batch.slots), sum(widths))
            rows[: sum(map(len, parts))] = torch.cat(parts)
            queries, latents = rows.split_with_sizes(widths, dim=1)
            ops.store_latents(queries, latents, cos_sin, batch, attention)
            return queries

        cached = [range(span.shared, span.cached) for span in spans]
        if any(cached):
            store(self.batch(cached, tables, layer.page_size), cached)
        new = [range(span.cached, span.length) for span in spans]
        batch = self.batch(new, tables, layer.page_size, padding)
        queries = store(batch, new)
        out = self.blank(len(queries), shape.heads * shape.value_dim)
        if layer.top_k:
            attention = replace(attention, selected=self._selection(batch, longest, layer.top_k))

        def expected_of(sequence: int) -> Tensor:
            history = histories[sequence]
            unrotated, latents = history.split_with_sizes(widths, dim=1)
            rotated, latents = reference.store_latents(unrotated, latents, cos_sin[: len(history)], attention)
            own = rotated[spans[sequence].cached :]
            picks = None if attention.selected is None else attention.selected[batch.sequence_of == sequence]
            return reference.attend_to_latents(
                own, latents, key_weights, value_weights, attention.scale, picks
            )

        run = partial(ops.attend_to_latents, queries, batch, attention, out)
        return Case(
            ops,
            run,
            out,
            lambda: torch.cat(list(map(expected_of, range(len(spans))))),
            self._tolerance(layer),
        )

    def _tolerance(self, layer: MLALayer) -> float:
        # A latent on the edge between two 16-bit values may round the other way in float64.
        tolerance = max(self.tolerance, TOLERANCE.get(layer.cache or self.dtype, 0.0) / 4)
        if self.model_dtype != self.dtype:  # The heads' matmuls round their inputs.
            return max(tolerance, INT16_TOLERANCE)
        return tolerance

    def _selection(self, batch: Batch, longest: int, top_k: int) -> Tensor:
        """Return `top_k` random visible positions for each token, as the indexer would write them."""
        scores = self.random(len(batch.positions), max(longest, top_k))
        is_hidden = torch.arange(scores.shape[1], device=scores.device) > batch.positions[:, None]
        best = scores.masked_fill(is_hidden, -math.inf).topk(top_k).indices.sort().values
        return self.put(best.masked_fill(best > batch.positions[:, None], -1).int())

    def _cache_scales(self, layer: MLALayer) -> Tensor:
        """Return random KV cache scales, in which the two channels of each RoPE pair are equal."""
        by_pair = self.kv_scales(layer.shape.qk_rope_head_dim // 2)
        rotary = by_pair.repeat_interleave(2) if layer.rope_interleave else by_pair.repeat(2)
        return self.put(torch.cat([self.kv_scales(layer.shape.kv_lora_rank), rotary]))

    def _head_weights(self, heads: int, shape: MatrixShape) -> Tensor:
        weights = self.random(heads, shape.rows, shape.columns) / math.sqrt(max(shape.rows, shape.columns))
        return weights.to(torch_dtype(self.model_dtype))

    def _stack(self, weights: Tensor) -> Matrix:
        matrices = (Matrix.of(FORMATS[self.model_dtype], [head.cpu()]) for head in weights)
        return self.ops.pack_stack(matrices, len(weights))


def _cached_values(cos_sin: Tensor, attention: MLA, rows: Tensor, first_position: int) -> Tensor:
    """Return what the cache would hold for these rows, in float64, before rounding to the cache's dtype."""
    unrounded = replace(attention, pages=torch.empty((0, *attention.pages.shape[1:]), dtype=torch.float64))
    queries, latents = rows.tensor_split([rows.shape[1] - attention.shape.cached_dim], dim=1)
    _, cached = reference.store_latents(queries, latents, cos_sin[first_position:][: len(rows)], unrounded)
    return cached if attention.cache_scales is None else cached / attention.cache_scales
