"""The fallback for every operation: the float64 reference, applied to the engine's own buffers.

An operation runs here only when the start-up check has rejected all of its kernels. Each subject's part is in
the `reference.py` of its folder.
"""

from collections.abc import Iterable
from typing import Any, cast

import torch

from tp_engine.kernels.attention.reference import TorchAttention
from tp_engine.kernels.compressed_attention.reference import TorchCompressedAttention
from tp_engine.kernels.encoder.reference import TorchEncoder
from tp_engine.kernels.gated_delta_net.reference import TorchDeltaNet
from tp_engine.kernels.hyper_connections.reference import TorchHyperConnections
from tp_engine.kernels.implementations import Operation
from tp_engine.kernels.indexer.reference import TorchIndexer
from tp_engine.kernels.mamba2.reference import TorchMamba2
from tp_engine.kernels.mla.reference import TorchMLA
from tp_engine.kernels.moe.reference import TorchMoE
from tp_engine.kernels.norm.reference import TorchNorm
from tp_engine.kernels.ops import Ops
from tp_engine.kernels.sampling.reference import TorchSampling

METHODS = {
    Operation.NORM: ("norm", "square_sums", "norm_by"),
    Operation.ELEMENTWISE: ("add", "gate", "scale_by_position"),
    Operation.EMBEDDING: ("embed",),
    Operation.GEMM: ("pack", "pack_stack", "pack_into", "linear", "gated_linear"),
    Operation.ROUTING: ("route",),
    Operation.MOE: ("experts", "routed_linear"),
    Operation.ATTENTION: ("prepare", "rope_and_store", "attend", "rope_and_attend", "holds_int16"),
    Operation.MLA: ("store_latents", "attend_to_latents"),
    Operation.INDEXER: ("store_index_keys", "select_keys"),
    Operation.DELTA_NET: ("delta_net",),
    Operation.MAMBA2: ("mamba2",),
    Operation.COMPRESSED_ATTENTION: ("rotate_heads", "store_rows", "compress", "attend_to_entries"),
    Operation.HYPER_CONNECTIONS: ("read_streams", "write_streams"),
    Operation.ENCODER: ("layer_norm", "activate", "rope", "encoder_attention", "pool"),
    Operation.LOGITS: ("log_normalizer", "mask_logits"),
    Operation.SAMPLING: ("sample",),
    Operation.REPLAY: ("bind", "capture"),
}


class TorchOps(
    TorchNorm,
    TorchMoE,
    TorchAttention,
    TorchMLA,
    TorchIndexer,
    TorchDeltaNet,
    TorchMamba2,
    TorchCompressedAttention,
    TorchHyperConnections,
    TorchEncoder,
    TorchSampling,
):
    """`Ops` in plain torch, on any device. Weights, KV pages and recurrent states are in plain layouts."""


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
    if {"norm", "linear"} & replacements.keys():  # The fused operations would run the rejected kernels.
        replacements["fused"] = None
    if {"linear", "experts"} & replacements.keys():  # The reference reads only the plain layout.
        replacements["repack"] = torch_ops.repack
    return cast(Ops, _Mixed(back_end, replacements))
