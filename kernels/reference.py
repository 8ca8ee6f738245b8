"""The reference for each operation of `ops.py`, in plain float64 torch.

It is slow, and meant to be obvious.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tp_engine.kernels.gemm.planes import unpack_bits
from tp_engine.kernels.ops import (
    L2_NORM_EPS,
    MLA,
    Attention,
    DeltaNet,
    Int8Rounding,
    Matrix,
    Router,
    TopK,
)

E2M1_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FP8_MAX = 448.0
# The constants of SplitMix64, as signed 64-bit integers.
SPLITMIX_STEP = 0x9E3779B97F4A7C15 - 2**64
SPLITMIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


def codes(matrix: Matrix) -> Tensor:
    """Return the numbers that a matrix's codes stand for, before any scale, as [rows, columns]."""
    format = matrix.format
    if format.bits >= 8:
        return matrix.data.double()
    stored = unpack_bits(matrix.data, 4).long()
    if format.codes == "e2m1":
        sizes = torch.tensor(E2M1_SIZES, dtype=torch.float64, device=stored.device)
        return torch.cat([sizes, -sizes])[stored]
    if matrix.high is not None:
        stored += 16 * unpack_bits(matrix.high, format.bits - 4)
    middle: int = 2 ** (format.bits - 1)
    return stored.double() - middle


def weights(matrix: Matrix) -> Tensor:
    """Dequantize a matrix in the plain layout to float64 [rows, columns]."""
    format = matrix.format
    values = codes(matrix)
    if matrix.scales is None:
        return values

    def by_run(plane: Tensor) -> Tensor:
        return plane.double().repeat_interleave(matrix.columns // plane.shape[1], dim=1)

    def by_group(plane: Tensor) -> Tensor:
        return by_run(plane) if matrix.group_of is None else plane.double()[:, matrix.group_of[0].long()]

    scales = by_group(matrix.scales)
    if format.scales == "e8m0":
        scales = torch.exp2(scales - 127)
    if matrix.block_scales is not None:
        scales = scales * by_run(matrix.block_scales)
    if matrix.zeros is not None:
        values = values - by_group(matrix.zeros)
    if matrix.mins is None:
        values = values * scales
    else:
        mins = by_group(matrix.mins)
        if matrix.block_mins is not None:
            mins = mins * by_run(matrix.block_mins)
        values = (values + 2 ** (format.bits - 1)) * scales + mins
    return values if matrix.row_scales is None else values * matrix.row_scales.double()


def embed(ids: Tensor, table: Matrix, first_id: int, scale: float) -> Tensor:
    rows = ids.long() - first_id
    held = (rows >= 0) & (rows < table.rows)
    return torch.where(held[:, None], weights(table)[torch.where(held, rows, 0)] * scale, 0.0)


def norm(x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    product = x.double() @ weights(matrix).T
    return product if matrix.bias is None else product + matrix.bias


def activate(x: Tensor, activation: str) -> Tensor:
    if activation == "gelu_tanh":
        return functional.gelu(x.double(), approximate="tanh")
    return functional.silu(x.double()) if activation == "silu" else x.double().sigmoid()


def gated_linear(x: Tensor, matrix: Matrix, activation: str, limit: float = 0.0) -> Tensor:
    return gate_times_up(linear(x, matrix), activation, limit)


def gate_times_up(product: Tensor, activation: str, limit: float = 0.0) -> Tensor:
    """Apply a gated activation to [tokens, 2 * width], gates first, and return [tokens, width]."""
    gate, up = product.chunk(2, dim=1)
    if activation != "clamped_swiglu":
        return activate(gate, activation) * up
    gate = gate.clamp(max=limit)
    return (up.clamp(-limit, limit) + 1) * gate * torch.sigmoid(1.702 * gate)


def through_fp8(x: Tensor) -> Tensor:
    """Round activations [tokens, columns] as an fp8 GEMM does, with a dynamic scale for each token."""
    scales = x.double().abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / FP8_MAX
    return as_stored(x.double(), torch.float8_e4m3fn, scales)


def through_int8(x: Tensor, rounding: Int8Rounding) -> Tensor:
    """Round activations [tokens, columns] as the CPU's int8 tiles do, with a scale for each span."""
    spans = functional.pad(x.double(), (0, -x.shape[1] % rounding.span)).unflatten(1, (-1, rounding.span))
    steps = spans.abs().amax(dim=2, keepdim=True).clamp(min=1e-30) / (
        2**17 if rounding.has_multipliers else 127
    )
    # A pair's multiplier is the least under which its magnitudes add up to at most 127.
    if rounding.has_multipliers:
        pair_sizes = (spans.abs() / steps).unflatten(2, (-1, 2)).sum(dim=3)
        steps = steps * (pair_sizes / 127 + 0.51).round().repeat_interleave(2, dim=2)
    rounded: Tensor = (spans / steps).round() * steps
    return rounded.flatten(1)[:, : x.shape[1]]


def route(logits: Tensor, router: Router) -> TopK:
    return route_with_margins(logits, router)[0]


def route_with_margins(logits: Tensor, router: Router) -> tuple[TopK, Tensor]:
    """Return the top-k experts, and each token's smallest relative gap between deciding scores.

    Where that gap is tiny, rounding may make a kernel choose differently.
    """
    rule = router.rule
    gaps = [torch.ones_like(logits[:, :1], dtype=torch.float64)]
    scores = logits.double().softmax(dim=1) if rule.scoring == "softmax" else logits.double().sigmoid()
    ranks = scores if router.choice_bias is None else scores + router.choice_bias

    def best(values: Tensor, count: int) -> Tensor:
        ranked, indices = values.sort(dim=1, descending=True, stable=True)
        contenders = ranked[:, : count + 1]
        gaps.append(-contenders.diff(dim=1) / contenders[:, :1].abs())
        return indices[:, :count]

    if rule.groups > 1:
        grouped = ranks.unflatten(1, (rule.groups, -1))
        group_ranks = grouped.sort(dim=2, descending=True).values[:, :, :2].sum(dim=2)
        left_out = torch.ones_like(group_ranks, dtype=torch.bool)
        left_out.scatter_(1, best(group_ranks, rule.top_groups), False)
        ranks = grouped.masked_fill(left_out[:, :, None], -torch.inf).flatten(1)
    chosen = best(ranks, rule.top_k)
    topk_weights = scores.gather(1, chosen)
    if rule.normalize:
        topk_weights = topk_weights / topk_weights.sum(dim=1, keepdim=True)
    topk_weights = topk_weights * rule.scale
    if router.expert_scales is not None:
        topk_weights = topk_weights * router.expert_scales[chosen]
    return TopK(chosen.int(), topk_weights), torch.cat(gaps, dim=1).amin(dim=1)


def expert(
    x: Tensor,
    gate_up: Matrix,
    down: Matrix,
    activation: str | None,
    limit: float = 0.0,
    first_column: int = 0,
    as_multiplied: Callable[[Tensor], Tensor] = Tensor.double,
) -> Tensor:
    """One expert's output [tokens, hidden], from its plain matrices.

    `as_multiplied` rounds the inputs of `down` as a kernel does.
    """
    gated = gated_linear(x, gate_up, activation, limit) if activation else linear(x, gate_up)
    padded = functional.pad(gated, (first_column, down.columns - first_column - gated.shape[1]))
    return linear(as_multiplied(padded), down)


def rope(qkv: Tensor, cos_sin: Tensor, attention: Attention) -> tuple[Tensor, Tensor, Tensor]:
    """Apply any QK norm and RoPE, and return queries, keys and values, each [tokens, heads, head_dim].

    The keys and values are rounded as the cache holds them.

    `cos_sin` has a row for each token.
    """
    _, kv_heads, _, head_dim = attention.keys.shape
    heads = qkv.double().unflatten(1, (-1, head_dim))
    queries, keys, values = heads.split_with_sizes([attention.heads, kv_heads, kv_heads], dim=1)
    cos, sin = cos_sin.double()[:, None].chunk(2, dim=2)

    def rotate(x: Tensor, weight: Tensor | None) -> Tensor:
        x = x if weight is None else norm(x, weight, attention.norm_eps)
        half = cos.shape[2]
        first, second, rest = x.tensor_split([half, 2 * half], dim=2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2)

    if attention.normalizes_values:
        values = norm(values, 1.0, attention.norm_eps)
    keys = as_stored(rotate(keys, attention.k_norm), attention.keys.dtype, attention.key_scales)
    values = as_stored(values, attention.keys.dtype, attention.value_scales)
    return rotate(queries, attention.q_norm), keys, values


def as_stored(x: Tensor, dtype: torch.dtype, scales: Tensor | None = None) -> Tensor:
    """Return x as it comes back from a cache of this type: divided by its scales, rounded and rescaled."""
    if scales is not None:
        return as_stored(x / scales, dtype) * scales
    limit = torch.finfo(dtype).max
    return x.clamp(-limit, limit).to(dtype).double()


def attend(queries: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
    """Return causal attention [tokens, heads * head_dim] for one sequence's last tokens."""
    grouped = queries.unflatten(1, (keys.shape[1], -1))
    scores = torch.einsum("tkgd,pkd->kgtp", grouped, keys) * attention.scale
    if attention.softcap:
        scores = attention.softcap * torch.tanh(scores / attention.softcap)
    positions = torch.arange(len(keys), device=keys.device)
    distance = positions[-len(queries) :, None] - positions
    hidden = (distance < 0) | (distance >= (attention.window or len(keys)))
    scores = scores.masked_fill(hidden, -torch.inf)
    if attention.sinks is not None:
        sinks = attention.sinks.double().view(*scores.shape[:2], 1, 1)
        scores = torch.cat([scores, sinks.expand(-1, -1, len(queries), 1)], dim=-1)
    probabilities = scores.softmax(dim=-1)[..., : len(keys)]
    return torch.einsum("kgtp,pkd->tkgd", probabilities, values).flatten(1)


def store_latents(queries: Tensor, latents: Tensor, cos_sin: Tensor, attention: MLA) -> tuple[Tensor, Tensor]:
    """Return MLA's rotated queries, and the row that the cache holds for each token.

    The queries are [tokens, heads, qk_nope_head_dim + qk_rope_head_dim].

    `cos_sin` has a row for each token.
    """
    shape = attention.shape
    cos, sin = cos_sin.double()[:, None].chunk(2, dim=2)

    def rotate(x: Tensor) -> Tensor:
        if attention.rope_interleave:
            even, odd = x[..., 0::2], x[..., 1::2]
            return torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=3).flatten(2)
        first, second = x.chunk(2, dim=2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2)

    plain, rotary = (
        queries.double().unflatten(1, (shape.heads, -1)).tensor_split([shape.qk_nope_head_dim], dim=2)
    )
    latent, key = latents.double().tensor_split([shape.kv_lora_rank], dim=1)
    cached = torch.cat([norm(latent, attention.norm, attention.norm_eps), rotate(key[:, None])[:, 0]], dim=1)
    stored = as_stored(cached, attention.pages.dtype, attention.cache_scales)
    return torch.cat([plain, rotate(rotary)], dim=2), stored


def attend_to_latents(
    queries: Tensor, cached: Tensor, key_weights: Tensor, value_weights: Tensor, scale: float
) -> Tensor:
    """Return MLA's output [tokens, heads * value_dim] for one sequence's last tokens.

    The weights are the unpacked stacks of `MLA`. This is the decompressed form, with no weight absorption.
    """
    heads, kv_lora_rank, _ = key_weights.shape
    latents, rotary_keys = cached.tensor_split([kv_lora_rank], dim=1)
    plain_keys = torch.einsum("pl,hld->phd", latents, key_weights.double())
    keys = torch.cat([plain_keys, rotary_keys[:, None].expand(-1, heads, -1)], dim=2)
    values = torch.einsum("pl,hdl->phd", latents, value_weights.double())
    scores = torch.einsum("thd,phd->htp", queries, keys) * scale
    positions = torch.arange(len(keys), device=keys.device)
    scores = scores.masked_fill(positions[-len(queries) :, None] < positions, -torch.inf)
    return torch.einsum("htp,phd->thd", scores.softmax(dim=-1), values).flatten(1)


def log_normalizer(logits: Tensor) -> Tensor:
    return logits.double().logsumexp(dim=1)


def distribution(logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> Tensor:
    """Return the probability that `sample` picks each id of one row."""
    if temperature == 0:
        return functional.one_hot(logits.argmax(), len(logits)).double()
    scores = logits.double() / temperature
    if 0 < top_k < len(scores):
        scores = scores.masked_fill(scores < scores.topk(top_k).values[-1], -torch.inf)
    if top_p < 1:
        ranked = scores.sort(descending=True).values
        last_kept = (ranked.softmax(dim=0).cumsum(dim=0) < top_p).sum().clamp(max=len(scores) - 1)
        scores = scores.masked_fill(scores < ranked[last_kept], -torch.inf)
    return scores.masked_fill((scores - scores.max()).exp() < min_p, -torch.inf).softmax(dim=0)


def uniform_noise(noise: Tensor, ids: Tensor) -> Tensor:
    """Return a uniform number between 0 and 1 for each id.

    It is output id + 1 of the SplitMix64 stream that `noise` seeds.
    """

    def shifted(bits: Tensor, places: int) -> Tensor:
        return (bits >> places) & ((1 << 64 - places) - 1)  # torch shifts the sign bit in.

    bits = noise + (ids.long() + 1) * SPLITMIX_STEP
    for places, multiplier in SPLITMIX_ROUNDS:
        bits = (bits ^ shifted(bits, places)) * multiplier
    return (shifted(bits, 12).double() + 0.5) * 2.0**-52


def sampling_scores(logits: Tensor, temperature: float, uniform: Tensor) -> Tensor:
    """Return each logit plus the temperature times its Gumbel noise. The highest that is kept wins."""
    return logits.double() - temperature * (-torch.log1p(-uniform)).log()


class DeltaState(NamedTuple):
    """One sequence's recurrent state and conv state in a Gated DeltaNet layer."""

    matrices: Tensor  # [value_heads, key_dim, value_dim]
    recent_inputs: Tensor  # [conv_kernel_size - 1, channels]: the convolution's last inputs, oldest first


def delta_net(x: Tensor, net: DeltaNet) -> Tensor:
    """Return Gated DeltaNet's output [tokens, value_heads * value_dim] for one whole sequence."""
    return torch.stack([output for output, _ in delta_net_steps(x, net, start=None)])


def delta_net_steps(
    x: Tensor, net: DeltaNet, start: DeltaState | None
) -> Iterator[tuple[Tensor, DeltaState]]:
    """Yield each token's output and the state after it. With no `start`, the state begins at zero."""
    shape = net.shape
    heads = shape.value_heads
    key_width = shape.key_heads * shape.key_dim
    value_width = heads * shape.value_dim
    inputs, z, b, a = x.double().split_with_sizes([shape.channels, value_width, heads, heads], dim=1)
    state, recent_inputs = start or (
        inputs.new_zeros(heads, shape.key_dim, shape.value_dim),
        inputs.new_zeros(shape.conv_kernel_size - 1, shape.channels),
    )

    padded = torch.cat([recent_inputs, inputs])
    convolved = functional.silu((padded.unfold(0, shape.conv_kernel_size, 1) * net.conv_weights.T).sum(2))
    q, k, v = convolved.split_with_sizes([key_width, key_width, value_width], dim=1)

    def unit_heads(flat: Tensor) -> Tensor:
        by_key_head: Tensor = flat.unflatten(1, (shape.key_heads, -1))
        by_head = by_key_head.repeat_interleave(heads // shape.key_heads, dim=1)
        return by_head * (by_head.square().sum(2, keepdim=True) + L2_NORM_EPS).rsqrt()

    queries = unit_heads(q) * shape.key_dim**-0.5
    keys = unit_heads(k)
    values = v.unflatten(1, (heads, -1))
    decays = torch.exp(-net.A_log.double().exp() * functional.softplus(a + net.dt_bias))
    beta = b.sigmoid()

    for token in range(len(x)):
        state = state * decays[token, :, None, None]
        error = values[token] - torch.einsum("hk,hkv->hv", keys[token], state)
        state = state + torch.einsum("hk,hv->hkv", keys[token], beta[token, :, None] * error)
        output = torch.einsum("hk,hkv->hv", queries[token], state)
        gated = norm(output, net.norm, net.norm_eps).flatten() * functional.silu(z[token])
        yield gated, DeltaState(state, padded[token + 1 : token + shape.conv_kernel_size])
