"""How a step's short sequences, those that decode or verify drafts, are attended. Shapes alone decide."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tp_engine.kernels.ops import Attention, Batch
from tp_engine.kernels.runtime.gpu.host import cdiv, next_power_of_2
from tp_engine.kernels.runtime.gpu.target import AttentionPass, Fusion, Target
from tp_engine.kernels.runtime.gpu.tiles import AttentionTile
from tp_engine.kernels.runtime.gpu.workspace import MAX_SPARES, SHORT_QUERY

SHARING_SEQUENCES = 8  # With fewer, the prefix pass's launch costs more than it can save.
LARGEST_FUSED_GROUP = 16  # Query heads for each KV head. One program would take too long to merge more.


@dataclass(frozen=True)
class DecodePlan:
    """Each query of a short sequence gets one partial result for each part of its context.

    A slot holds one part of one sequence: [short, heads] results. There is a slot for each program of the
    decode pass, and then [prefix_splits, sequences] for the prefix pass. A sequence of one part needs none.
    """

    short: int  # The most tokens that a short sequence has.
    tile: AttentionTile
    spares: int  # As in decode_splits.py.
    prefix_tile: AttentionTile
    prefix_splits: int  # Parts of a shared prefix; 0 if none is looked for.
    partials: Tensor  # float32, read as [slots, short, heads, head_dim]
    log_sums: Tensor  # float32, read as [slots, short, heads]: log2 of the part's softmax sum
    counters: Tensor  # As in arrivals.py, read as [spares, kv_heads].
    may_fuse: bool  # Whether the decode pass can do RoPE and the merge too.


@dataclass(frozen=True)
class DecodePlanner:
    """What plans depend on beside the step and the layer."""

    target: Target
    dtype: torch.dtype  # Of the queries.
    scratch: Tensor  # float32
    counters: Tensor
    most_splits: int

    def plan(
        self, batch: Batch, attention: Attention, prepared: DecodePlan | None = None
    ) -> DecodePlan | None:
        """None if even one token's heads overflow a tile, so that no sequence is short.

        `prepared` is the plan of the layer that the page table's groups and splits were found for. Another
        layer takes each of them as it is, or does without it if it has no room.
        """
        target = self.target
        _, kv_heads, _, head_dim = attention.keys.shape
        group = attention.heads // kv_heads
        sequences = batch.context_lens.shape[0]
        tile = target.attention_tile(AttentionPass.DECODE, head_dim, self.dtype, attention.keys.dtype)
        prefix_tile = target.attention_tile(AttentionPass.PREFIX, head_dim, self.dtype, attention.keys.dtype)
        tokens_in_a_tile = min(SHORT_QUERY, tile.rows // group)
        if tokens_in_a_tile == 0:
            return None
        short = batch.max_query if batch.max_query <= tokens_in_a_tile else 1

        slots_that_fit = self.scratch.shape[0] // (short * attention.heads * (head_dim + 1))
        may_share = sequences >= SHARING_SEQUENCES and (prepared is None or prepared.prefix_splits > 0)
        prefix_splits = 0
        if may_share and slots_that_fit >= 2 * sequences:
            programs = cdiv(sequences * short * group, prefix_tile.rows) * kv_heads
            most = min(self.most_splits, slots_that_fit // sequences // 2)
            prefix_splits = target.splits(programs, most, prefix_tile.per_sm)
        sharing_slots = (1 + prefix_splits) * sequences if prefix_splits else 0

        room = min(slots_that_fit - sharing_slots, self.counters.shape[0] // kv_heads)
        if prepared is None:
            most = min(room, sequences * self.most_splits, MAX_SPARES)
            spares = target.splits(kv_heads, most, tile.per_sm)
        else:
            spares = prepared.spares
        if not 2 <= spares <= room:
            spares = 0

        is_decoding = batch.max_query == 1 and group <= LARGEST_FUSED_GROUP
        return DecodePlan(
            short=short,
            tile=tile._replace(rows=max(16, next_power_of_2(short * group))),
            spares=spares,
            prefix_tile=prefix_tile,
            prefix_splits=prefix_splits,
            partials=self.scratch,
            log_sums=self.scratch[(spares + sharing_slots) * short * attention.heads * head_dim :],
            counters=self.counters,
            may_fuse=is_decoding and target.fuses(Fusion.DECODE, sequences),
        )
