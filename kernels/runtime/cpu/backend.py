"""The `Ops` interface on Numba kernels."""

import math
import mmap
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from tp_engine.declarations.sharding import round_up
from tp_engine.kernels.attention.cpu import rope
from tp_engine.kernels.attention.cpu.attention import AttentionRunner
from tp_engine.kernels.attention.cpu.cache import holds_int16
from tp_engine.kernels.compressed_attention import cpu as compressed
from tp_engine.kernels.compressed_attention.interface import (
    CompressedAttention,
    Compressor,
    HeadRotation,
    PagedRows,
)
from tp_engine.kernels.encoder.cpu import rows as encoder_rows
from tp_engine.kernels.encoder.cpu.attention import encoder_attention
from tp_engine.kernels.gated_delta_net.cpu import delta_net
from tp_engine.kernels.gemm.cpu import embed, matmul
from tp_engine.kernels.gemm.cpu.dots import HOST_DOTS, NO_DOTS, Dots
from tp_engine.kernels.gemm.cpu.packing import Packer, pick
from tp_engine.kernels.hyper_connections.cpu import read_streams, write_streams
from tp_engine.kernels.hyper_connections.interface import HyperConnection
from tp_engine.kernels.indexer.cpu import KeySelector, store_index_keys
from tp_engine.kernels.indexer.workspace import cpu_scores_shape
from tp_engine.kernels.mamba2.cpu import mamba2
from tp_engine.kernels.mla.cpu.attention import MLARunner
from tp_engine.kernels.mla.cpu.store import store_latents
from tp_engine.kernels.mla.cpu.workspace import absorbed_floats
from tp_engine.kernels.moe.cpu import routing
from tp_engine.kernels.moe.cpu.experts import ExpertRunner
from tp_engine.kernels.norm import cpu as rowwise
from tp_engine.kernels.ops import (
    MLA,
    Attention,
    Batch,
    DeltaNet,
    Draws,
    EncoderAttention,
    Experts,
    IndexKeys,
    IndexKeyWriter,
    Mamba2,
    Matrix,
    Router,
    Sampling,
    StateBatch,
    TopK,
)
from tp_engine.kernels.runtime.cpu.launch import Launch
from tp_engine.kernels.runtime.cpu.team import team
from tp_engine.kernels.runtime.cpu.workspace import expert_buffers, parked_shape, scratch_floats
from tp_engine.kernels.sampling import cpu as sampling_kernels
from tp_engine.kernels.sizes import Extents

ARENA_BYTES = 64 * 2**20
OVERREAD_BYTES = 256  # A tile reads whole panels, also at the end of a KV page that is narrower.


class NumbaOps:
    """Turns each operation into launches, which a team of threads runs before the call returns.

    It owns the kernels' workspace. A kernel is compiled, or read from the cache, when it is first launched.
    """

    device = torch.device("cpu")

    fused = None  # A launch costs almost nothing here.

    def __init__(
        self,
        extents: Extents,
        threads: int,
        dots: Dots = HOST_DOTS,
        weight_memory: Callable[[tuple[int, ...], torch.dtype], Tensor] | None = None,
    ) -> None:
        self.threads = threads
        self._weight_memory = weight_memory
        self._dots = dots if extents.may_round_inputs else NO_DOTS
        self._team = team(threads)
        self._arena = mmap.mmap(-1, 1)
        self._arena_used = 0
        self._recording: list[Launch | Callable[[], None]] | None = None
        self._scratch = self.empty((threads, scratch_floats(extents)), torch.float32).numpy()
        parked = self.empty(parked_shape(extents, threads), torch.float32)
        self._attention = AttentionRunner(
            self.empty((len(parked),), torch.int64), parked, threads, self._dots
        )
        self._latents = MLARunner(self.empty((absorbed_floats(extents),), torch.float32))
        self._selector = KeySelector(self.empty(cpu_scores_shape(extents), torch.float32), threads)
        integers, floats = expert_buffers(extents)
        self._experts = ExpertRunner(
            self.empty((integers,), torch.int32), self.empty((floats,), torch.float32), threads
        )

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocate from an arena of huge pages, which stream faster and cost nothing until touched."""
        count = math.prod(shape)
        if count == 0:
            return torch.empty(shape, dtype=dtype)
        size = round_up(count * dtype.itemsize, 64)
        if self._arena_used + size + OVERREAD_BYTES > len(self._arena):
            length = round_up(size + OVERREAD_BYTES, ARENA_BYTES)
            self._arena = mmap.mmap(-1, length, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            self._arena.madvise(mmap.MADV_HUGEPAGE)
            self._arena_used = 0
        start = self._arena_used
        self._arena_used += size
        return torch.frombuffer(self._arena, dtype=dtype, count=count, offset=start).view(shape)

    def pack(self, matrix: Matrix) -> Matrix:
        return pick(self.pack_stack([matrix], 1), 0)

    def repack(self, *matrices: Matrix) -> tuple[Matrix, ...]:
        return matrices

    def pack_stack(self, matrices: Iterable[Matrix], count: int) -> Matrix:
        return Packer(self._weight_memory or self.empty, self._run, self._dots).stack(matrices, count)

    def pack_into(self, stack: Matrix, index: int, matrix: Matrix) -> None:
        Packer(self.empty, self._run, self._dots).overwrite(stack, index, matrix)

    def prepare(self, batch: Batch, attention: Attention) -> None:
        """Do nothing, since `attend` finds shared pages as it goes."""

    def embed(self, ids: Tensor, table: Matrix, first_id: int, scale: float, out: Tensor) -> None:
        self._run(embed.embed(ids, table, first_id, scale, out))

    def norm(
        self, x: Tensor, weight: Tensor, eps: float, out: Tensor, residual: Tensor | None = None
    ) -> None:
        self._run(rowwise.norm(x, weight, eps, out, residual))

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        self._run(matmul.linear(x, matrix, out, self.threads))

    def gated_linear(self, x: Tensor, matrix: Matrix, activation: str, out: Tensor) -> None:
        self._run(matmul.linear(x, matrix, out, self.threads, activation))

    def holds_int16(self, attention: Attention) -> bool:
        """Whether this layer's float16 pages hold int16, which the check's reference must then round to."""
        return holds_int16(attention, self._dots)

    def rope_and_store(self, qkv: Tensor, cos_sin: Tensor, batch: Batch, attention: Attention) -> None:
        self._run(rope.rope_and_store(qkv, cos_sin, batch, attention, self.threads, self._dots))

    def attend(self, queries: Tensor, batch: Batch, attention: Attention, out: Tensor) -> None:
        self._run(self._attention.launch(queries, batch, attention, out))

    def rope_and_attend(
        self, qkv: Tensor, cos_sin: Tensor, rope_rows: Tensor, batch: Batch, attention: Attention, out: Tensor
    ) -> None:
        self.rope_and_store(qkv, cos_sin, replace(batch, positions=rope_rows), attention)
        self.attend(qkv[:, : out.shape[1]], batch, attention, out)

    def store_index_keys(
        self, queries: Tensor, keys: Tensor, cos_sin: Tensor, batch: Batch, writer: IndexKeyWriter
    ) -> None:
        self._run(store_index_keys(queries, keys, cos_sin, batch, writer))

    def select_keys(
        self, queries: Tensor, head_weights: Tensor, batch: Batch, keys: IndexKeys, out: Tensor
    ) -> None:
        self._run(*self._selector.launches(queries, head_weights, batch, keys, out))

    def delta_net(self, x: Tensor, batch: StateBatch, net: DeltaNet, out: Tensor) -> None:
        self._run(*delta_net(x, batch, net, out))

    def mamba2(self, inputs: Tensor, batch: StateBatch, layer: Mamba2, out: Tensor) -> None:
        self._run(*mamba2(inputs, batch, layer, out))

    def route(self, logits: Tensor, router: Router, out: TopK, sequence_of: Tensor) -> None:
        self._run(routing.route(logits, router, out))

    def experts(self, x: Tensor, choices: TopK, experts: Experts, out: Tensor, accumulate: bool) -> None:
        self._run(*self._experts.launches(x, choices, experts, out, accumulate))

    def routed_linear(self, x: Tensor, ids: Tensor, stack: Matrix, expert_map: Tensor, out: Tensor) -> None:
        self._run(*self._experts.routed_linear(x, ids, stack, expert_map, out))

    def add(self, x: Tensor, out: Tensor, x_scale: float = 1.0, out_scale: float = 1.0) -> None:
        self._run(rowwise.add(x, out, x_scale, out_scale))

    def gate(self, gates: Tensor, activation: str, x: Tensor, limit: float = 0.0) -> None:
        self._run(rowwise.gate(gates, activation, x, limit))

    def scale_by_position(self, x: Tensor, positions: Tensor, beta: float, interval: int) -> None:
        self._run(rowwise.scale_by_position(x, positions, beta, interval))

    def square_sums(self, x: Tensor, out: Tensor) -> None:
        self._run(rowwise.square_sums(x, out))

    def norm_by(self, x: Tensor, square_sums: Tensor, width: int, weight: Tensor, eps: float) -> None:
        self._run(rowwise.norm_by(x, square_sums, width, weight, eps))

    def store_latents(
        self, queries: Tensor, latents: Tensor, cos_sin: Tensor, batch: Batch, attention: MLA
    ) -> None:
        self._run(store_latents(queries, latents, cos_sin, batch, attention))

    def attend_to_latents(self, queries: Tensor, batch: Batch, attention: MLA, out: Tensor) -> None:
        self._run(*self._latents.launches(queries, batch, attention, out))

    def rotate_heads(self, x: Tensor, positions: Tensor, rotation: HeadRotation, out: Tensor) -> None:
        self._run(compressed.rotate_heads(x, positions, rotation, out))

    def store_rows(self, x: Tensor, cache: PagedRows) -> None:
        self._run(compressed.store_rows(x, cache))

    def compress(self, inputs: PagedRows, compressor: Compressor, entries: PagedRows) -> None:
        self._run(compressed.compress(inputs, compressor, entries))

    def attend_to_entries(
        self,
        queries: Tensor,
        attention: CompressedAttention,
        recent: PagedRows,
        entries: PagedRows | None,
        chosen: Tensor | None,
        out: Tensor,
    ) -> None:
        self._run(compressed.attend_to_entries(queries, attention, recent, entries, chosen, out))

    def read_streams(self, streams: Tensor, connection: HyperConnection, mixing: Tensor, out: Tensor) -> None:
        self._run(read_streams(streams, connection, mixing, out))

    def write_streams(self, update: Tensor, mixing: Tensor, streams: Tensor) -> None:
        self._run(write_streams(update, mixing, streams))

    def layer_norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        out: Tensor,
        residual: Tensor | None = None,
    ) -> None:
        self._run(encoder_rows.layer_norm(x, weight, bias, eps, out, residual))

    def activate(self, x: Tensor, activation: str, out: Tensor, up: Tensor | None = None) -> None:
        self._run(encoder_rows.activate(x, activation, out, up))

    def rope(self, x: Tensor, head_dim: int, cos_sin: Tensor, positions: Tensor) -> None:
        self._run(encoder_rows.rope(x, head_dim, cos_sin, positions))

    def encoder_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        bounds: Tensor,
        attention: EncoderAttention,
        out: Tensor,
    ) -> None:
        self._run(encoder_attention(queries, keys, values, bounds, attention, out))

    def pool(self, x: Tensor, ranges: Tensor, out: Tensor, use_max: bool = False) -> None:
        self._run(encoder_rows.pool(x, ranges, out, use_max))

    def log_normalizer(self, logits: Tensor, out: Tensor) -> None:
        self._run(sampling_kernels.log_normalizer(logits, out))

    def mask_logits(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        self._run(sampling_kernels.mask_logits(logits, rows, masks))

    def sample(self, logits: Tensor, sampling: Sampling, out: Draws, first_id: int = 0) -> None:
        self._run(sampling_kernels.sample(logits, first_id, sampling, out))

    def enqueue(self, call: Callable[[], None]) -> None:
        if self._recording is None:
            call()
        else:
            self._recording.append(call)

    def bind(self, calls: Callable[[], None]) -> Callable[[], None]:
        return self.capture(calls)

    def capture(self, forward: Callable[[], None]) -> Callable[[], None]:
        """Record a forward's launches, as the CPU's equivalent of a CUDA graph.

        In a replay, all the kernels between two collectives run in one call from Python.
        """
        recording: list[Launch | Callable[[], None]] = []
        self._recording = recording
        try:
            forward()
        finally:
            self._recording = None
        calls: list[Callable[[], None]] = []
        for are_calls, group in groupby(recording, callable):
            items: list[Any] = list(group)
            if are_calls:
                calls += items
            else:
                calls.append(self._team.link(items, self._scratch))

        def replay() -> None:
            for call in calls:
                call()

        return replay

    def _run(self, *launches: Launch) -> None:
        if self._recording is None:
            self._team.link(launches, self._scratch)()
        else:
            self._recording += launches
