"""The fallback for every operation: the float64 reference, applied to the engine's own buffers.

It is slow, it allocates, and it waits for the device, so no CUDA graph can hold it. An operation runs here
only when the start-up check has rejected all of its kernels. Work is cut into slices, so that its temporary
tensors stay within `implementations.reference_workspace_bytes`.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, cast

import torch
from torch import Tensor
from torch.nn import functional

from tp_engine.kernels import reference
from tp_engine.kernels.gemm.gpu import packing
from tp_engine.kernels.gemm.planes import as_indexable, of_stack, select_rows, unpack_bits
from tp_engine.kernels.implementations import REFERENCE_SLICE, Operation
from tp_engine.kernels.ops import (
    MLA,
    Attention,
    Batch,
    DeltaNet,
    Draws,
    Experts,
    Matrix,
    Ops,
    Router,
    Sampling,
    StateBatch,
    TopK,
)

Arguments = ParamSpec("Arguments")
Call = Callable[[], None]

METHODS = {
    Operation.NORM: ("norm", "square_sums", "norm_by"),
    Operation.ELEMENTWISE: ("add", "gate"),
    Operation.EMBEDDING: ("embed",),
    Operation.GEMM: ("pack", "pack_stack", "linear", "gated_linear"),
    Operation.ROUTING: ("route",),
    Operation.MOE: ("experts",),
    Operation.ATTENTION: ("prepare", "rope_and_store", "attend", "rope_and_attend"),
    Operation.MLA: ("store_latents", "attend_to_latents"),
    Operation.DELTA_NET: ("delta_net",),
    Operation.LOGITS: ("log_normalizer", "mask_logits"),
    Operation.SAMPLING: ("sample",),
    Operation.REPLAY: ("bind", "capture"),
}


class _Mixed:
    """A back end, some of whose methods are replaced by those of `TorchOps`."""

    def __init__(self, back_end: Ops, replacements: dict[str, Any]) -> None:
        self._back_end = back_end
        vars(self).update(replacements)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._back_end, name)


def with_reference(back_end: Ops, operations: Iterable[Operation], dtype: torch.dtype) -> Ops:
    """Return the back end with these operations replaced by the reference.

    `dtype` is the activations' type.
    """
    torch_ops = TorchOps(back_end.device, dtype, back_end.enqueue)
    replacements = {name: getattr(torch_ops, name) for operation in operations for name in METHODS[operation]}
    return cast(Ops, _Mixed(back_end, replacements))


def _enqueued(
    method: Callable[Concatenate["TorchOps", Arguments], None],
) -> Callable[Concatenate["TorchOps", Arguments], None]:
    """Make a method run in order with the back end's kernels, which on a CPU may be recorded for later."""

    @wraps(method)
    def enqueue(self: "TorchOps", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        self.enqueue(partial(method, self, *args, **kwargs))

    return enqueue


class TorchOps:
    """`Ops` in plain torch, on any device. Weights, KV pages and recurrent states are in plain layouts."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, enqueue: Callable[[Call], None] | None = None
    ) -> None:
        self.device = device
        self._dtype = dtype
        self._enqueue = enqueue

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def pack(self, matrix: Matrix) -> Matrix:
        return packing.pack(matrix, self.device, self._dtype)

    def pack_stack(self, matrices: Iterable[Matrix], count: int) -> Matrix:
        return packing.pack_stack(matrices, count, self.device)

    def enqueue(self, call: Call) -> None:
        if self._enqueue is None:
            call()
        else:
            self._enqueue(call)

    def bind(self, calls: Call) -> Call:
        return calls

    def capture(self, forward: Call) -> Call:
        return forward

    # Operations on each token's row alone

    @_enqueued
    def embed(self, ids: Tensor, table: Matrix, first_id: int, scale: float, out: Tensor) -> None:
        for tokens in _slices(len(ids), table.columns):
            rows = ids[tokens].long() - first_id
            is_held = (rows >= 0) & (rows < table.rows)
            values = self._weights(table, torch.where(is_held, rows, 0))
            # Sorting puts the padding first, and then the columns in their first order.
            if table.order is not None:
                order = table.order[0].to(self.device)
                values = values[:, order.argsort()[int((order < 0).sum()) :]]
            out[tokens] = torch.where(is_held[:, None], values[:, : out.shape[1]] * scale, 0.0)

    @_enqueued
    def norm(
        self, x: Tensor, weight: Tensor, eps: float, out: Tensor, residual: Tensor | None = None
    ) -> None:
        for tokens in _slices(*x.shape):
            total = x[tokens].double()
            if residual is not None:
                total = total + residual[tokens]
                residual[tokens] = total
            out[tokens] = reference.norm(total, weight, eps)

    @_enqueued
    def add(self, x: Tensor, out: Tensor, x_scale: float = 1.0, out_scale: float = 1.0) -> None:
        for tokens in _slices(*x.shape):
            out[tokens] = (out[tokens] + x[tokens].double() * x_scale) * out_scale

    @_enqueued
    def gate(self, gates: Tensor, activation: str, x: Tensor) -> None:
        for tokens in _slices(*x.shape):
            x[tokens] = x[tokens] * reference.activate(gates[tokens], activation)

    @_enqueued
    def square_sums(self, x: Tensor, out: Tensor) -> None:
        for tokens in _slices(*x.shape):
            out[tokens] = x[tokens].double().square().sum(dim=1)

    @_enqueued
    def norm_by(self, x: Tensor, square_sums: Tensor, width: int, weight: Tensor, eps: float) -> None:
        for tokens in _slices(*x.shape):
            x[tokens] = x[tokens] * (square_sums[tokens, None].double() / width + eps).rsqrt() * weight

    # GEMMs and MoE

    @_enqueued
    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        for tokens in _slices(len(x), max(matrix.rows, matrix.columns)):
            out[tokens] = self._product(x[tokens], matrix)

    @_enqueued
    def gated_linear(self, x: Tensor, matrix: Matrix, activation: str, out: Tensor) -> None:
        for tokens in _slices(len(x), max(matrix.rows, matrix.columns)):
            out[tokens] = reference.gate_times_up(self._product(x[tokens], matrix), activation)

    @_enqueued
    def route(self, logits: Tensor, router: Router, out: TopK) -> None:
        for tokens in _slices(*logits.shape):
            choices = reference.route(logits[tokens], router)
            out.ids[tokens] = choices.ids
            out.weights[tokens] = choices.weights

    @_enqueued
    def experts(self, x: Tensor, choices: TopK, experts: Experts, out: Tensor, accumulate: bool) -> None:
        down = experts.down
        after_width = down.columns - experts.first_column - experts.width
        for tokens in _slices(len(x), max(x.shape[1], experts.gate_up.rows, down.rows)):
            total = out[tokens].to(torch.float64, copy=True)
            if not accumulate:
                total.zero_()
            local_ids = experts.expert_map[choices.ids[tokens].long()]  # [tokens, top_k]
            for expert in sorted(set(local_ids.flatten().tolist()) - {-1}):
                routed, choice = torch.nonzero(local_ids == expert, as_tuple=True)
                gated = self._product(x[tokens][routed], of_stack(experts.gate_up, expert))
                if experts.activation:
                    gated = reference.gate_times_up(gated, experts.activation, experts.limit)
                gated = functional.pad(gated, (experts.first_column, after_width))
                weights = choices.weights[tokens][routed, choice, None]
                total[routed] += weights * self._product(gated, of_stack(down, expert))
            out[tokens] = total

    def _product(self, x: Tensor, matrix: Matrix) -> Tensor:
        """x @ matrix.T + bias, in float64."""
        x = x.double()
        if matrix.order is not None:
            order = matrix.order[0].to(self.device).long()  # -1 marks a column of padding.
            x = torch.where(order >= 0, x[:, order.clamp(min=0)], 0.0)
        parts = [x @ self._weights(matrix, rows).T for rows in _slices(matrix.rows, matrix.columns)]
        product = torch.cat(parts, dim=1)
        return product if matrix.bias is None else product + matrix.bias.to(self.device)

    def _weights(self, matrix: Matrix, rows: slice | Tensor) -> Tensor:
        """Dequantize some rows of a matrix to float64 on the device. It may be in host memory."""
        if isinstance(rows, Tensor):
            rows = rows.to(matrix.data.device)
        return reference.weights(select_rows(matrix, rows).with_planes(lambda it: it.to(self.device)))

    # Attention

    def prepare(self, batch: Batch, attention: Attention) -> None:
        """Sequences share no work here."""

    @_enqueued
    def rope_and_store(self, qkv: Tensor, cos_sin: Tensor, batch: Batch, attention: Attention) -> None:
        _, kv_heads, _, head_dim = attention.keys.shape
        width = (attention.heads + 2 * kv_heads) * head_dim
        for tokens in _slices(len(qkv), width):
            whole = functional.pad(qkv[tokens], (0, width - qkv.shape[1]))  # It may hold only queries.
            queries, keys, values = reference.rope(whole, cos_sin[batch.positions[tokens].long()], attention)
            if attention.key_scales is not None and attention.value_scales is not None:
                queries = queries * attention.key_scales.repeat_interleave(attention.heads // kv_heads, dim=0)
                keys = keys / attention.key_scales
                values = values / attention.value_scales
            qkv[tokens, : attention.heads * head_dim] = queries.flatten(1)
            if attention.writes_cache:
                _store(attention.keys.transpose(1, 2), batch.slots[tokens], keys)
                _store(attention.values.transpose(1, 2), batch.slots[tokens], values)

    @_enqueued
    def attend(self, queries: Tensor, batch: Batch, attention: Attention, out: Tensor) -> None:
        _, kv_heads, _, head_dim = attention.keys.shape
        group = attention.heads // kv_heads
        out.zero_()  # Padding stays finite.
        for kv_head in range(kv_heads):
            heads = slice(kv_head * group, (kv_head + 1) * group)
            columns = slice(heads.start * head_dim, heads.stop * head_dim)
            own = replace(attention, sinks=None if attention.sinks is None else attention.sinks[heads])
            for tokens, pages, seen in _query_slices(batch, group, attention.window):
                keys = _load(attention.keys[:, kv_head], pages, seen)[:, None]
                values = _load(attention.values[:, kv_head], pages, seen)[:, None]
                if attention.value_scales is not None:
                    values = values * attention.value_scales[kv_head]
                rotated = queries[tokens, columns].double().unflatten(1, (group, head_dim))
                out[tokens, columns] = reference.attend(rotated, keys, values, own)

    def rope_and_attend(
        self, qkv: Tensor, cos_sin: Tensor, rope_rows: Tensor, batch: Batch, attention: Attention, out: Tensor
    ) -> None:
        self.rope_and_store(qkv, cos_sin, replace(batch, positions=rope_rows), attention)
        self.attend(qkv[:, : out.shape[1]], batch, attention, out)

    @_enqueued
    def store_latents(
        self, queries: Tensor, latents: Tensor, cos_sin: Tensor, batch: Batch, attention: MLA
    ) -> None:
        shape = attention.shape
        for tokens in _slices(*queries.shape):
            angles = cos_sin[batch.positions[tokens].long()]
            rotated, cached = reference.store_latents(queries[tokens], latents[tokens], angles, attention)
            if attention.cache_scales is not None:
                rotated[..., shape.qk_nope_head_dim :] *= attention.cache_scales[shape.kv_lora_rank :]
                cached = cached / attention.cache_scales
            queries[tokens] = rotated.flatten(1)
            _store(attention.pages, batch.slots[tokens], cached)

    @_enqueued
    def attend_to_latents(self, queries: Tensor, batch: Batch, attention: MLA, out: Tensor) -> None:
        shape = attention.shape
        out.zero_()
        for tokens, pages, seen in _query_slices(batch, rows_per_token=1, window=0):
            cached = _load(attention.pages, pages, seen)
            if attention.cache_scales is not None:  # The queries carry the scales of the rotary key.
                cached[:, : shape.kv_lora_rank] *= attention.cache_scales[: shape.kv_lora_rank]
            by_head = queries[tokens].unflatten(1, (shape.heads, -1))
            for head in range(shape.heads):
                out[tokens, head * shape.value_dim : (head + 1) * shape.value_dim] = (
                    reference.attend_to_latents(
                        by_head[:, head : head + 1].double(),
                        cached,
                        attention.key_weights.data[head : head + 1].to(self.device),
                        attention.value_weights.data[head : head + 1].to(self.device),
                        attention.scale,
                    )
                )

    # Recurrent states

    @_enqueued
    def delta_net(self, x: Tensor, batch: StateBatch, net: DeltaNet, out: Tensor) -> None:
        starts = batch.query_starts.tolist()
        saves = batch.saves.tolist()
        out.zero_()
        for source, first, end in zip(batch.sources.tolist(), starts, starts[1:], strict=False):
            state = None if source < 0 else reference.DeltaState(*(it.double() for it in _slot(net, source)))
            for part in _slices(end - first, x.shape[1] * net.shape.conv_kernel_size):
                steps = reference.delta_net_steps(x[first:end][part], net, state)
                for token, (output, state) in enumerate(steps, start=first + part.start):
                    out[token] = output
                    if saves[token] >= 0:
                        for saved, current in zip(_slot(net, saves[token]), state, strict=True):
                            saved.copy_(current)

    # Logits

    @_enqueued
    def log_normalizer(self, logits: Tensor, out: Tensor) -> None:
        for rows in _slices(*logits.shape):
            out[rows] = reference.log_normalizer(logits[rows])

    @_enqueued
    def mask_logits(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        for row, mask in zip(rows.tolist(), masks, strict=True):
            logits[row].masked_fill_(unpack_bits(mask, 1)[: logits.shape[1]] == 0, -torch.inf)

    @_enqueued
    def sample(self, logits: Tensor, sampling: Sampling, out: Draws, first_id: int = 0) -> None:
        ids = torch.arange(first_id, first_id + logits.shape[1], device=self.device)
        filters = (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
        for row, (temperature, *limits) in enumerate(zip(*(it.tolist() for it in filters), strict=True)):
            scores = logits[row].double().nan_to_num(torch.inf, torch.inf, -torch.inf)
            if temperature > 0 and scores.max().isfinite():
                is_kept = reference.distribution(scores, temperature, *limits) > 0
                uniform = reference.uniform_noise(sampling.noise[row], ids)
                scores = torch.where(
                    is_kept, reference.sampling_scores(scores, temperature, uniform), -torch.inf
                )
            out.ids[row] = first_id + scores.argmax()
            out.scores[row] = scores.max()


def _slices(count: int, width: int) -> list[slice]:
    """Cut `count` rows of `width` elements into slices of about REFERENCE_SLICE elements."""
    step = max(1, REFERENCE_SLICE // width)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def _store(pool: Tensor, slots: Tensor, values: Tensor) -> None:
    """Write a row of `values` to each slot of a pool [pages, page_size, ...]. Padding has slot -1."""
    is_real = slots >= 0
    slots = slots[is_real].long()
    page_size = pool.shape[1]
    as_indexable(pool)[slots // page_size, slots % page_size] = as_indexable(values[is_real].to(pool.dtype))


def _load(pool: Tensor, pages: Tensor, positions: range) -> Tensor:
    """Gather float64 [positions, width] from a pool [pages, page_size, width], through a block table."""
    at = torch.arange(positions.start, positions.stop, device=pool.device)
    page_size = pool.shape[1]
    return as_indexable(pool)[pages[at // page_size].long(), at % page_size].view(pool.dtype).double()


def _query_slices(batch: Batch, rows_per_token: int, window: int) -> Iterator[tuple[slice, Tensor, range]]:
    """Yield slices of each sequence's tokens, with its block table and the positions that they see."""
    starts = batch.query_starts.tolist()
    sequences = zip(batch.context_lens.tolist(), batch.page_starts.tolist(), starts, starts[1:], strict=False)
    for context, page_start, first, end in sequences:
        cached = context - (end - first)
        for part in _slices(end - first, max(1, context) * rows_per_token):
            oldest = max(0, cached + part.start - window + 1) if window else 0
            tokens = slice(first + part.start, first + part.stop)
            yield tokens, batch.pages[page_start:], range(oldest, cached + part.stop)


def _slot(net: DeltaNet, slot: int) -> reference.DeltaState:
    """Return views of the recurrent state in one slot."""
    shape = net.shape
    matrices = net.states[slot, : shape.matrix_floats].view(shape.value_heads, shape.key_dim, -1)
    recent = net.recent_inputs[slot, : (shape.conv_kernel_size - 1) * shape.channels].view(-1, shape.channels)
    return reference.DeltaState(matrices[..., : shape.value_dim], recent)
