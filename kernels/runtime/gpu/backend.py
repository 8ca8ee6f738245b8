"""The `Ops` interface on Triton kernels, which are compiled on a CUDA device and interpreted on a CPU."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from tp_engine.errors import InputError
from tp_engine.kernels.attention.gpu.cudnn_attention import CudnnPrefill
from tp_engine.kernels.attention.gpu.decode_attention import DecodePlanner
from tp_engine.kernels.attention.gpu.dispatch import PagedAttention
from tp_engine.kernels.attention.gpu.rope import Rotation, rope_and_store
from tp_engine.kernels.compressed_attention import gpu as compressed
from tp_engine.kernels.compressed_attention.interface import (
    CompressedAttention,
    Compressor,
    HeadRotation,
    PagedRows,
)
from tp_engine.kernels.encoder import gpu as encoder
from tp_engine.kernels.encoder.interface import ACTIVATIONS
from tp_engine.kernels.gated_delta_net.gpu import delta_net
from tp_engine.kernels.gemm.gpu import humming, packing
from tp_engine.kernels.gemm.gpu.dispatch import Gemm, Linear
from tp_engine.kernels.gemm.gpu.embed import embed
from tp_engine.kernels.gemm.gpu.epilogue import Activation
from tp_engine.kernels.gemm.gpu.formats import pair_table
from tp_engine.kernels.gemm.interface import FusedOps
from tp_engine.kernels.hyper_connections.gpu import read_streams, write_streams
from tp_engine.kernels.hyper_connections.interface import HyperConnection
from tp_engine.kernels.implementations import (
    AS_PREFERRED,
    FP8_MOE,
    HUMMING,
    PDL,
    SPLIT_KV_ATTENTION,
    Selection,
)
from tp_engine.kernels.indexer.gpu import KeySelector, store_index_keys
from tp_engine.kernels.mamba2.gpu import mamba2
from tp_engine.kernels.mla.gpu.dispatch import MLAPasses
from tp_engine.kernels.mla.gpu.store import store_latents
from tp_engine.kernels.moe.gpu.dispatch import rounds_to_fp8, run_experts, run_routed_linear
from tp_engine.kernels.moe.gpu.routing import route
from tp_engine.kernels.norm.gpu import add, gate, norm, norm_by, scale_by_position, square_sums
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
    torch_dtype,
)
from tp_engine.kernels.runtime.gpu import workspace
from tp_engine.kernels.runtime.gpu.graphs import GraphRecorder
from tp_engine.kernels.runtime.gpu.scratch import Scratch
from tp_engine.kernels.runtime.gpu.target import IS_INTERPRETED, LARGEST_HEAD, Target
from tp_engine.kernels.runtime.gpu.triton_cache import use_tolerant_cache
from tp_engine.kernels.sampling.gpu.logits import log_normalizer, mask_logits
from tp_engine.kernels.sampling.gpu.sample import sample
from tp_engine.kernels.sizes import Extents


class TritonOps:
    """The Triton back end. It owns the workspace that the kernels share.

    It launches on the thread's current CUDA device, which the constructor sets.

    No operation allocates, waits for the device or autotunes. Which compiled variant a launch takes depends
    only on the model, and on the powers of two that the step's tokens and its longest query round up to.
    """

    is_interpreted = IS_INTERPRETED

    def __init__(
        self,
        device: torch.device,
        extents: Extents,
        target: Target | None = None,
        selection: Selection = AS_PREFERRED,
    ) -> None:
        """`target` stands in for the device's own, to check another card's launches without it."""
        use_tolerant_cache()
        self.device = device
        self.target = target or Target.of(device)
        if not selection.allows(PDL):
            self.target = replace(self.target, allows_pdl=False)
        _check_supported(device, self.target, extents)
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)
        self.selection = selection
        self.dtype = torch_dtype(extents.dtype)
        self.scratch = self.empty((workspace.scratch_bytes(extents),), torch.uint8)
        self.counters = self.empty((workspace.COUNTERS,), torch.int32).zero_()
        pair_table(self.scratch.device)
        self.matmuls = Linear(
            target=self.target,
            selection=selection,
            scratch=self.scratch,
            counters=self.counters,
            gate_up=self.empty((extents.tokens, extents.gated_rows), self.dtype),
            gathered=self.empty((extents.tokens, workspace.gathered_columns(extents)), self.dtype),
        )
        planner = DecodePlanner(
            target=self.target,
            dtype=self.dtype,
            scratch=self.scratch.view(torch.float32),
            counters=self.counters,
            max_context=extents.context,
        )
        self.attention = PagedAttention(
            planner,
            CudnnPrefill(self.target, extents, selection, self.scratch),
            may_split=selection.allows(SPLIT_KV_ATTENTION),
            group_buffers=self.empty(workspace.groups_shape(extents), torch.int32),
            split_buffers=self.empty(workspace.splits_shape(extents), torch.int32),
        )
        self.latent_attention = MLAPasses(self.target, extents, self.scratch) if extents.latents else None
        self.selector = KeySelector(self.target, extents, self.scratch)
        self._graphs = GraphRecorder()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    @property
    def fused(self) -> FusedOps:
        return self.matmuls

    def pack(self, matrix: Matrix) -> Matrix:
        return packing.pack(matrix, self.device, self.dtype)

    def pack_stack(self, matrices: Iterable[Matrix], count: int) -> Matrix:
        return packing.pack_stack(matrices, count, self.device)

    def pack_into(self, stack: Matrix, index: int, matrix: Matrix) -> None:
        packing.pack_into(stack, index, matrix)

    def repack(self, *matrices: Matrix) -> tuple[Matrix, ...]:
        is_chosen = self.selection.fastest.get(humming.layout_key(matrices)) == HUMMING.name
        if not (is_chosen and self.selection.allows(HUMMING) and humming.may_repack(matrices, self.dtype)):
            return matrices
        if not all(map(humming.has_4_bit_zeros, matrices)):
            return matrices
        return tuple(humming.repack(matrix, self.dtype) for matrix in matrices)

    def embed(self, ids: Tensor, table: Matrix, first_id: int, scale: float, out: Tensor) -> None:
        embed(self.target, ids, table, out, first_id=first_id, scale=scale)

    def norm(
        self, x: Tensor, weight: Tensor, eps: float, out: Tensor, residual: Tensor | None = None
    ) -> None:
        norm(self.target, x, weight, eps, out, residual)

    def square_sums(self, x: Tensor, out: Tensor) -> None:
        square_sums(self.target, x, out)

    def norm_by(self, x: Tensor, square_sums: Tensor, width: int, weight: Tensor, eps: float) -> None:
        norm_by(self.target, x, square_sums, whole_width=width, weight=weight, eps=eps)

    def add(self, x: Tensor, out: Tensor, x_scale: float = 1.0, out_scale: float = 1.0) -> None:
        add(self.target, x, out, x_scale=x_scale, out_scale=out_scale)

    def gate(self, gates: Tensor, activation: str, x: Tensor, limit: float = 0.0) -> None:
        _check_activation(activation, "sigmoid", "silu", "gelu_tanh", "relu", "clamped_silu")
        gate(self.target, gates, activation, x, limit)

    def scale_by_position(self, x: Tensor, positions: Tensor, beta: float, interval: int) -> None:
        scale_by_position(self.target, x, positions, beta, interval)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        self.matmuls.multiply(Gemm(x, matrix, out))

    def gated_linear(self, x: Tensor, matrix: Matrix, activation: str, out: Tensor) -> None:
        _check_activation(activation, "silu", "gelu_tanh")
        self.matmuls.multiply(Gemm(x, matrix, out, Activation(activation)))

    def route(self, logits: Tensor, router: Router, out: TopK, sequence_of: Tensor) -> None:
        route(self.target, logits, router, out, sequence_of)

    def experts(self, x: Tensor, choices: TopK, experts: Experts, out: Tensor, accumulate: bool) -> None:
        if experts.activation is not None:
            _check_activation(
                experts.activation, "silu", "gelu_tanh", "clamped_silu", "clamped_swiglu", "relu2"
            )
        in_fp8 = self.rounds_experts_to_fp8(x, experts)
        scratch = Scratch(self.scratch)
        run_experts(self.target, scratch, x, choices, experts, out, accumulate=accumulate, in_fp8=in_fp8)

    def routed_linear(self, x: Tensor, ids: Tensor, stack: Matrix, expert_map: Tensor, out: Tensor) -> None:
        run_routed_linear(self.target, Scratch(self.scratch), x, ids, stack, expert_map, out)

    def rounds_experts_to_fp8(self, x: Tensor, experts: Experts) -> bool:
        """Whether `experts` would round the inputs of this call's fp8 stacks to fp8."""
        return self.selection.allows(FP8_MOE) and rounds_to_fp8(self.target, x, experts)

    def rope_and_store(self, qkv: Tensor, cos_sin: Tensor, batch: Batch, attention: Attention) -> None:
        rope_and_store(self.target, Rotation(qkv, cos_sin, batch.positions, batch.slots), attention)

    def prepare(self, batch: Batch, attention: Attention) -> None:
        self.attention.prepare(batch, attention)

    def attend(self, queries: Tensor, batch: Batch, attention: Attention, out: Tensor) -> None:
        self.attention.attend(queries, batch, attention, out)

    def rope_and_attend(
        self, qkv: Tensor, cos_sin: Tensor, rope_rows: Tensor, batch: Batch, attention: Attention, out: Tensor
    ) -> None:
        rotation = Rotation(qkv, cos_sin, rope_rows, batch.slots)
        self.attention.attend(qkv[:, : out.shape[1]], batch, attention, out, rotation)

    def store_latents(
        self, queries: Tensor, latents: Tensor, cos_sin: Tensor, batch: Batch, attention: MLA
    ) -> None:
        store_latents(self.target, queries, latents, cos_sin, batch, attention)

    def attend_to_latents(self, queries: Tensor, batch: Batch, attention: MLA, out: Tensor) -> None:
        assert self.latent_attention is not None
        self.latent_attention.attend(queries, batch, attention, out)

    def store_index_keys(
        self, queries: Tensor, keys: Tensor, cos_sin: Tensor, batch: Batch, writer: IndexKeyWriter
    ) -> None:
        store_index_keys(self.target, queries, keys, cos_sin, batch, writer)

    def select_keys(
        self, queries: Tensor, head_weights: Tensor, batch: Batch, keys: IndexKeys, out: Tensor
    ) -> None:
        self.selector.select(queries, head_weights, batch, keys, out)

    def delta_net(self, x: Tensor, batch: StateBatch, net: DeltaNet, out: Tensor) -> None:
        delta_net(self.target, x, batch, net, out)

    def mamba2(self, inputs: Tensor, batch: StateBatch, layer: Mamba2, out: Tensor) -> None:
        mamba2(self.target, inputs, batch, layer, out)

    def rotate_heads(self, x: Tensor, positions: Tensor, rotation: HeadRotation, out: Tensor) -> None:
        compressed.rotate_heads(self.target, x, positions, rotation, out)

    def store_rows(self, x: Tensor, cache: PagedRows) -> None:
        compressed.store_in_cache(self.target, x, cache)

    def compress(self, inputs: PagedRows, compressor: Compressor, entries: PagedRows) -> None:
        compressed.compress(self.target, inputs, compressor, entries)

    def attend_to_entries(
        self,
        queries: Tensor,
        attention: CompressedAttention,
        recent: PagedRows,
        entries: PagedRows | None,
        chosen: Tensor | None,
        out: Tensor,
    ) -> None:
        compressed.attend_to_entries(
            self.target,
            queries,
            attention,
            recent=recent,
            entries=entries,
            chosen=chosen,
            out=out,
            scratch=self.scratch,
        )

    def read_streams(self, streams: Tensor, connection: HyperConnection, mixing: Tensor, out: Tensor) -> None:
        read_streams(self.target, streams, connection, mixing, out)

    def write_streams(self, update: Tensor, mixing: Tensor, streams: Tensor) -> None:
        write_streams(self.target, update, mixing, streams)

    def layer_norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        out: Tensor,
        residual: Tensor | None = None,
    ) -> None:
        encoder.layer_norm(x, weight, bias, eps, out, residual)

    def activate(self, x: Tensor, activation: str, out: Tensor, up: Tensor | None = None) -> None:
        _check_activation(activation, *ACTIVATIONS)
        encoder.activate(x, activation, out, up)

    def rope(self, x: Tensor, head_dim: int, cos_sin: Tensor, positions: Tensor) -> None:
        encoder.rope(x, head_dim, cos_sin, positions)

    def encoder_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        bounds: Tensor,
        attention: EncoderAttention,
        out: Tensor,
    ) -> None:
        encoder.encoder_attention(queries, keys, values, bounds, attention, out)

    def pool(self, x: Tensor, ranges: Tensor, out: Tensor, use_max: bool = False) -> None:
        encoder.pool(x, ranges, out, use_max)

    def log_normalizer(self, logits: Tensor, out: Tensor) -> None:
        log_normalizer(self.target, logits, out)

    def mask_logits(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        mask_logits(self.target, logits, rows, masks)

    def sample(self, logits: Tensor, sampling: Sampling, out: Draws, first_id: int = 0) -> None:
        sample(self.target, logits, first_id, sampling, out, scratch=self.scratch)

    def enqueue(self, call: Callable[[], None]) -> None:
        call()  # NCCL orders itself against the current stream, and a graph records that.

    def bind(self, calls: Callable[[], None]) -> Callable[[], None]:
        return calls  # The device is busy with the forward meanwhile.

    def capture(self, forward: Callable[[], None]) -> Callable[[], None]:
        if self.device.type == "cpu":
            return forward
        return self._graphs.capture(forward)


def _check_activation(activation: str, *known: str) -> None:
    if activation not in known:
        raise ValueError(f"There is no kernel for the activation {activation!r}.")


def _check_supported(device: torch.device, target: Target, extents: Extents) -> None:
    if device.type == "cpu" and not IS_INTERPRETED:
        raise InputError("Triton runs on a CPU only if TRITON_INTERPRET=1 is set before it is imported.")
    if IS_INTERPRETED and extents.dtype == "bfloat16":
        raise InputError("Triton's interpreter multiplies bfloat16 wrongly. Choose float32 or float16.")
    if target.capability < 80:
        raise InputError(f"The Triton kernels need sm_80 or newer, and this GPU is sm_{target.capability}.")
    if extents.head_dim > LARGEST_HEAD:
        raise InputError(
            f"The Triton kernels take heads of up to {LARGEST_HEAD} elements, not {extents.head_dim}."
        )
