"""Finds the scales under which every key and value of a model fits a float16 or an fp8 KV cache.

There is no calibration. An RMSNorm's output, divided by the norm's weight, has a length of at most
sqrt(hidden). By Cauchy-Schwarz, that bounds each channel of K and of V for any input, from the weights alone.
Each channel's scale is the smallest power of two that brings its bound within the cache's range. Ordinary
values are about sqrt(hidden) times smaller than the bound, which costs a floating-point type no precision.

If the model's files bring a scale for an fp8 cache, each channel starts from that, and doubles it until its
bound fits. Values are then rounded as the files intend, but one beyond the calibrated range is not clipped.

A channel's scale depends only on that channel's weights. So it is the same at any tp_size and in any world.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from tp_engine.checkpoints.quantized import codecs
from tp_engine.declarations.adapters import EMBEDDING_UPDATE, WHOLE, update_name
from tp_engine.declarations.architecture import Branch
from tp_engine.declarations.aux_drafter import PREFIX
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import Role, Weight
from tp_engine.layers.dflash.spec import CONTEXT_NORM
from tp_engine.layers.specs import AttentionSpec, MLASpec
from tp_engine.model_executor.weights import Read, read_vector

# What a channel's bound is scaled to. The room above it covers the rounding of the activations.
MAX_STORED = {"fp8": 400.0, "float16": 2.0**14}
# What an adapter that is loaded later may add to a channel of a float16 cache, whose range is 65,504.
MAX_STORED_UPDATE = 2.0**15
MIN_SCALE = 2.0**-80  # Queries are multiplied by the scales, and subnormal floats are slow on a CPU.
DECODED_AT_ONCE = 2**18  # The number of weights to dequantize at a time.


def find_kv_scales(
    read: Read, shard: Shard, kv_dtype: str, embedding_peaks: Tensor | None = None
) -> dict[int, Tensor]:
    """The float32 scales of each layer's cache on one rank, shaped as its kind's `scales_shape` says.

    `embedding_peaks` is the maximum of all the ranks' `own_embedding_peaks`. A lone rank need not give it.
    """
    if embedding_peaks is None:
        embedding_peaks = own_embedding_peaks(read, shard)
    bounds = _Bounds(read, shard, embedding_peaks)
    scales = {}
    for layer in (id.layer for id, spec in shard.caches.items() if spec.scales_shape):
        least = bounds.of_cache(layer) / MAX_STORED[kv_dtype]
        published = _published_scales(shard, layer) if kv_dtype == "fp8" else None
        if published is None:
            found = torch.where(least > 0, least.log2().ceil().exp2().clamp(min=MIN_SCALE), 1.0)
        else:
            found = published * (least / published).log2().ceil().clamp(min=0).exp2()
        scales[layer] = found.float()
    return scales


def fits_kv_scales(
    read: Read, shard: Shard, slot: int, vectors: Mapping[str, Tensor], scales: Mapping[int, Tensor]
) -> bool:
    """Whether a float16 cache with these scales has room for the LoRA terms of a new adapter in a slot.

    `read` has the adapter's factors under the id 1, and `vectors` are the rank's. No other weight is needed.
    """
    bounds = _UpdateBounds(read, shard, slot, vectors)
    return all((bounds.of_cache(layer) <= MAX_STORED_UPDATE * it.cpu()).all() for layer, it in scales.items())


def own_embedding_peaks(read: Read, shard: Shard) -> Tensor:
    """The largest magnitude in each column of this rank's rows of the embedding, as [hidden].

    It is zero unless it is needed, which is where attention reads the residual stream without a norm.
    """
    peaks = torch.zeros(shard.arch.hidden_size)
    if shard.stage.is_first and shard.arch.attends_without_a_norm:
        weights = {weight.name: weight for weight in shard.weights}

        def peaks_of(name: str) -> Tensor:
            return torch.stack(
                [rows.abs().amax(dim=0) for rows in _decoded(read, shard, weights[name])]
            ).amax(dim=0)

        for name in weights.keys() & {"embedding", f"{EMBEDDING_UPDATE}.{WHOLE}"}:
            peaks = torch.maximum(peaks, peaks_of(name))
        if stack := weights.get(f"{EMBEDDING_UPDATE}.b"):
            a_peaks = peaks_of(f"{EMBEDDING_UPDATE}.a")
            terms = [torch.cat(list(_decoded(read, shard, b))).abs() @ a_peaks for b in stack.each()]
            peaks += torch.stack(terms).amax(dim=0)
    return peaks


def _published_scales(shard: Shard, layer: int) -> Tensor | None:
    """The KV scales from the model's files, if any, in a shape that broadcasts to this rank's cache."""
    published = shard.precision.kv_scales.get(layer)
    if published is None:
        return None
    attention = _attention_branch(shard, layer).block
    if not isinstance(attention, AttentionSpec):
        return torch.tensor(published.keys[0], dtype=torch.float64)
    heads = attention.head_share(shard.tp_size, shard.rank).kv
    by_head = torch.tensor([published.keys, published.values], dtype=torch.float64)
    return by_head[:, heads.start : heads.stop, None]


def _attention_branch(shard: Shard, layer: int) -> Branch:
    branches = shard.arch.layer(layer).branches
    return next(it for it in branches if isinstance(it.block, AttentionSpec | MLASpec))


def _decoded(read: Read, shard: Shard, weight: Weight, first_row: int = 0) -> Iterator[Tensor]:
    """Dequantize a matrix of any format to float32, a few rows at a time."""
    planes = tuple(read(weight, shard).values())
    step = max(1, DECODED_AT_ONCE // len(weight.stored_columns))
    for top in range(first_row, weight.rows, step):
        block = codecs.cut_rows(planes, weight.format, slice(top, top + step))
        yield codecs.decode(block, weight.format)[:, weight.used_columns]


class _Bounds:
    """Computes upper bounds on the magnitudes of one rank's activations, in float64, for each channel."""

    def __init__(self, read: Read, shard: Shard, embedding_peaks: Tensor) -> None:
        self._read = read
        self._shard = shard
        self._arch = shard.arch
        self._embedding_peaks = embedding_peaks
        # In a pipeline, some of the weights that bound a stage's caches belong to earlier stages.
        self._weights = {weight.name: weight for weight in shard.weights_of_all_stages}
        self._projections = {
            (weight.layer, part.source.split(".")[-2]): (weight, index)
            for weight in shard.weights_of_all_stages
            if weight.role is Role.MATRIX
            for index, part in enumerate(weight.parts)
        }

    def of_cache(self, layer: int) -> Tensor:
        attention = _attention_branch(self._shard, layer).block
        if isinstance(attention, AttentionSpec):
            return torch.stack([self._keys(layer, attention), self._values(layer, attention)])
        assert isinstance(attention, MLASpec)
        return self._latents(layer, attention)

    def _kv_heads(self, spec: AttentionSpec) -> int:
        return len(spec.head_share(self._shard.tp_size, self._shard.rank).kv)

    def _keys(self, layer: int, spec: AttentionSpec) -> Tensor:
        """Bound the keys after RoPE, as [kv_heads, head_dim]."""
        kv_heads = self._kv_heads(spec)
        if spec.qk_norm == "each head":
            keys = self._normed(f"layers.{layer}.k_norm", spec.head_dim).repeat(kv_heads)
        elif spec.qk_norm == "all heads":
            keys = self._normed(f"layers.{layer}.k_norm", spec.kv_heads * spec.head_dim)
        else:
            keys = self._projected(layer, "k_proj")
        pairs = len(spec.rope.frequencies)
        first, second, unrotated = keys.view(kv_heads, -1).tensor_split([pairs, 2 * pairs], dim=1)
        rotated = torch.hypot(first, second) * abs(spec.rope.scale)
        return torch.cat([rotated, rotated, unrotated], dim=1)

    def _values(self, layer: int, spec: AttentionSpec) -> Tensor:
        """Bound the values, as [kv_heads, head_dim]."""
        if spec.normalizes_values:
            width = self._kv_heads(spec) * spec.head_dim
            values = torch.full((width,), math.sqrt(spec.head_dim), dtype=torch.float64)
        else:
            values = self._projected(layer, "k_proj" if spec.values_from_keys else "v_proj")
        return values.view(-1, spec.head_dim)

    def _latents(self, layer: int, spec: MLASpec) -> Tensor:
        """Bound MLA's normed latent and its key after RoPE, as [kv_lora_rank + qk_rope_head_dim]."""
        latent = self._normed(f"layers.{layer}.latent_norm", spec.kv_lora_rank)
        key = self._projected(layer, "kv_a_proj_with_mqa", first_row=spec.kv_lora_rank)
        if spec.rope_interleave:
            rotated = torch.hypot(key[0::2], key[1::2]).repeat_interleave(2)
        else:
            rotated = torch.hypot(*key.chunk(2)).repeat(2)
        return torch.cat([latent, rotated * abs(spec.rope.scale)])

    def _normed(self, name: str, width: int) -> Tensor:
        """Bound the output of an RMSNorm that spans `width` channels."""
        return self._vector(name).double().abs() * math.sqrt(width)

    def _projected(self, layer: int, module: str, first_row: int = 0) -> Tensor:
        """Bound this rank's outputs of a K or V projection, including its bias and any LoRA adapter."""
        weight, index = self._projections[layer, module]
        gains = self._input_gains(layer)

        def of_rows(rows: Tensor) -> Tensor:
            lengths: Tensor = torch.linalg.vector_norm(rows * gains, dim=1, dtype=torch.float64)
            return lengths * math.sqrt(len(gains))

        def of_matrix(matrix: Weight, bias: Weight | None) -> Tensor:
            bounds = torch.cat(
                [of_rows(rows) for rows in _decoded(self._read, self._shard, matrix, first_row)]
            )
            return bounds + read_vector(self._read, bias, self._shard)[first_row:].abs() if bias else bounds

        bias = self._weights.get(f"{weight.name}.bias")
        bounds = of_matrix(
            replace(weight, parts=(weight.parts[index],)), bias and replace(bias, parts=(bias.parts[index],))
        )
        name = update_name(weight.name, index)
        if stack := self._weights.get(f"{name}.{WHOLE}"):
            biases = self._weights.get(f"{stack.name}.bias")
            for adapter in stack.experts:
                replaced = of_matrix(stack.of_expert(adapter), biases and biases.of_expert(adapter))
                bounds = torch.maximum(bounds, replaced)
        updates = [of_rows(b[first_row:] @ a) for a, b in self._lora_factors(name)]
        return bounds + torch.stack(updates).amax(dim=0) if updates else bounds

    def _lora_factors(self, name: str) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the A and B matrices of each LoRA adapter that changes one part of a matrix."""
        if f"{name}.a" not in self._weights:
            return
        for pair in zip(self._weights[f"{name}.a"].each(), self._weights[f"{name}.b"].each(), strict=True):
            a, b = (torch.cat(list(_decoded(self._read, self._shard, factor))) for factor in pair)
            yield a, b

    def _input_gains(self, layer: int) -> Tensor:
        """Gains, as float32 [hidden], such that attention's input divided by them has an RMS of at most 1."""
        branch = _attention_branch(self._shard, layer)
        if branch.input_norm:
            gains = self._vector(f"layers.{layer}.{branch.name}_norm")
            if layer >= len(self._arch.layers) and PREFIX + CONTEXT_NORM in self._weights:
                # A DFlash layer also caches the K and V of the context, which has a norm of its own.
                return torch.maximum(gains.abs(), self._vector(PREFIX + CONTEXT_NORM).abs())
            return gains
        # In OLMo 2 the input is the residual stream: an embedding, plus the outputs of the earlier norms.
        terms = [self._embedding_peaks * self._arch.embedding_scale]
        for earlier in range(layer):
            for branch in self._arch.layers[earlier].branches:
                weight = self._vector(f"layers.{earlier}.{branch.name}_out_norm")
                terms.append(weight * self._arch.residual_scale)
        return (torch.stack(terms).double().square().sum(dim=0) * len(terms)).sqrt().float()

    def _vector(self, name: str) -> Tensor:
        """Return a norm's weight. If adapters replace it, each element is the largest magnitude of all."""
        vector = read_vector(self._read, self._weights[name], self._shard)
        if replacements := self._weights.get(f"{name}.{WHOLE}"):
            others = read_vector(self._read, replacements, self._shard).view(-1, len(vector))
            return torch.maximum(vector.abs(), others.abs().amax(dim=0))
        return vector


class _UpdateBounds(_Bounds):
    """Bounds only what one adapter's LoRA terms add to each channel. Attention must have an input norm."""

    def __init__(self, read: Read, shard: Shard, slot: int, vectors: Mapping[str, Tensor]) -> None:
        super().__init__(read, shard, embedding_peaks=torch.empty(0))
        self._slot = slot
        self._vectors = vectors

    def _projected(self, layer: int, module: str, first_row: int = 0) -> Tensor:
        weight, index = self._projections[layer, module]
        stacks = [self._weights.get(f"{update_name(weight.name, index)}.{factor}") for factor in "ab"]
        factors = [it.of_expert(1) for it in stacks if it and self._slot in it.experts]
        if not factors:
            return torch.zeros(len(weight.parts[index].rows) - first_row, dtype=torch.float64)
        a, b = (torch.cat(list(_decoded(self._read, self._shard, factor))) for factor in factors)
        gains = self._input_gains(layer)
        lengths: Tensor = torch.linalg.vector_norm(b[first_row:] @ a * gains, dim=1, dtype=torch.float64)
        return lengths * math.sqrt(len(gains))

    def _vector(self, name: str) -> Tensor:
        return self._vectors[name]
