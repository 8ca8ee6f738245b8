"""Chooses and launches the attention passes of a step.

Long sequences (prefill) take the context pass, or cuDNN where that has been chosen. Short ones (decode, or
verifying drafts) take the prefix pass if they share a prefix, then the split-KV decode pass, and then the
merge.
"""

from collections import deque
from itertools import cycle
from typing import NamedTuple

from torch import Tensor

from tp_engine.kernels.attention.gpu.context_attention import context_attention
from tp_engine.kernels.attention.gpu.cudnn_attention import CudnnPrefill
from tp_engine.kernels.attention.gpu.decode_attention import (
    DecodePlan,
    DecodePlanner,
    Splits,
    choose_splits,
    decode_attention,
    merge_attention,
)
from tp_engine.kernels.attention.gpu.prefix_attention import Groups, find_groups, prefix_attention
from tp_engine.kernels.attention.gpu.query_tiles import TilePlan, WorkList, list_work
from tp_engine.kernels.attention.gpu.rope import Rotation, rope_and_store
from tp_engine.kernels.ops import Attention, Batch
from tp_engine.kernels.runtime.gpu.target import AttentionPass


class Plans(NamedTuple):
    """One layer's plans for a step. A pass that can have no sequence has no plan."""

    context: TilePlan | None
    decode: DecodePlan | None


class PreparedTable(NamedTuple):
    """The attention metadata that the device has computed for one block table, under some plans.

    `groups` is filled only if there is a prefix pass, and `work` only if there is a context pass.
    """

    batch: Batch
    plans: Plans
    groups: Groups
    splits: Splits
    work: WorkList


class PagedAttention:
    """Paged attention on one GPU. It keeps the metadata of the batches that were prepared last."""

    def __init__(
        self,
        planner: DecodePlanner,
        cudnn: CudnnPrefill,
        *,
        may_split: bool,
        group_buffers: Tensor,
        split_buffers: Tensor,
    ) -> None:
        """Without `may_split`, the context pass takes every sequence, however short, and splits none."""
        self.may_split = may_split
        self.target = planner.target
        self.planner = planner
        self.cudnn = cudnn
        # Block tables take these in turn. The last is for a layer that cannot use its table's metadata.
        self.group_buffers = group_buffers  # [block tables + 1, 3, sequences]
        self.split_buffers = split_buffers  # [block tables + 1, 6, sequences + 1]
        tables = group_buffers.shape[0] - 1
        self.prepared: deque[PreparedTable] = deque(maxlen=tables)  # The latest first.
        self._turns = cycle(range(tables))

    def prepare(self, batch: Batch, attention: Attention) -> None:
        """Find a batch's shared prefixes and KV splits, once for all the layers that use its block table."""
        plans = self._plan(batch, attention)
        self.prepared.appendleft(self._compute_metadata(batch, attention, plans, next(self._turns)))

    def attend(
        self,
        queries: Tensor,
        batch: Batch,
        attention: Attention,
        out: Tensor,
        rotation: Rotation | None = None,
    ) -> None:
        """Launch one layer's attention for a batch that has been prepared.

        Given a `rotation`, `queries` are the first columns of its qkv, and RoPE and the KV write are still to
        be done. They are fused into the decode pass if the plan allows it.
        """
        table = next((table for table in self.prepared if table.batch is batch), None)
        if table is None and attention.is_causal:
            raise ValueError(
                f"`attend` takes one of the last {self.prepared.maxlen} batches that were prepared."
            )
        plans = self._plan(batch, attention)
        if table is None or plans != table.plans:  # Its heads or window may differ from the prepared layer's.
            table = self._compute_metadata(batch, attention, plans, turn=-1)
        context, plan = plans
        if rotation is not None and not (plan and plan.may_fuse):
            rope_and_store(self.target, rotation, attention)
            rotation = None

        if context is not None:
            work = table.work
            if self.cudnn.is_chosen(queries, batch, attention, out):
                work = self._work_list(turn=-1)
                list_work(
                    self.target, batch, context, work, self.cudnn.attend(queries, batch, attention, out)
                )
            context_attention(self.target, queries, batch, attention, out, plan=context, work=work)
        if plan is None:
            return
        if rotation is not None:
            queries = out  # A program stores its rotated queries where their outputs will go.
        if plan.prefix_splits:
            prefix_attention(
                self.target, queries, batch, attention, plan=plan, groups=table.groups, rotation=rotation
            )
        shared_lens = table.groups.shared_lens
        decode_attention(
            self.target,
            queries,
            batch,
            attention,
            out,
            plan=plan,
            shared_lens=shared_lens,
            splits=table.splits,
            rotation=rotation,
        )
        if rotation is None and (plan.split_entries or plan.prefix_splits):
            merge_attention(
                self.target, batch, attention, out, plan=plan, shared_lens=shared_lens, splits=table.splits
            )

    def _plan(self, batch: Batch, attention: Attention) -> Plans:
        planner = self.planner
        decode = planner.plan(batch, attention) if self.may_split else None
        max_short_len = decode.max_short_len if decode else 0
        if batch.max_query <= max_short_len:
            return Plans(None, decode)
        _, kv_heads, _, head_dim = attention.keys.shape
        tile = self.target.attention_tile(
            AttentionPass.CONTEXT, head_dim, planner.dtype, attention.keys.dtype
        )
        context = TilePlan(
            tokens=range(batch.slots.shape[0]),
            sequences=batch.context_lens.shape[0],
            max_short_len=max_short_len,
            kv_heads=kv_heads,
            group=attention.heads // kv_heads,
            value_dim=head_dim,
            window=attention.window,
            block_m=tile.rows,
            num_sms=self.target.num_sms,
            scratch=planner.scratch,
            max_splits=planner.max_splits if self.may_split else 1,
        )
        return Plans(context, decode)

    def _compute_metadata(self, batch: Batch, attention: Attention, plans: Plans, turn: int) -> PreparedTable:
        """Launch the kernels that fill the buffers of this turn."""
        groups = Groups(*self.group_buffers[turn].unbind())
        starts, counts, first_entries = self.split_buffers[turn, :3].unbind()
        splits = Splits(starts, counts[:-1], first_entries, share=counts[-1:])
        work = self._work_list(turn)
        context, decode = plans
        if context:
            list_work(self.target, batch, context, work, taken=None)
        if decode and decode.prefix_splits:
            find_groups(self.target, batch, attention, decode, groups)
        if decode:
            choose_splits(self.target, batch, plan=decode, shared_lens=groups.shared_lens, splits=splits)
        return PreparedTable(batch, plans, groups, splits, work)

    def _work_list(self, turn: int) -> WorkList:
        starts, entry_starts, counts = self.split_buffers[turn, 3:].unbind()
        return WorkList(starts, entry_starts, counts[: self.group_buffers.shape[2]])
