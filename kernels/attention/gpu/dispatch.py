"""Chooses and launches the attention passes of a step.

Long sequences (prefill) take the context pass. Short ones (decode, or verifying drafts) take the prefix pass
if they share a prefix, then the split-KV decode pass, and then the merge.
"""

from collections import deque
from itertools import cycle
from typing import NamedTuple

from torch import Tensor

from tp_engine.kernels.attention.gpu.context_attention import context_attention
from tp_engine.kernels.attention.gpu.decode_attention import (
    DecodePlan,
    DecodePlanner,
    Splits,
    choose_splits,
    decode_attention,
    merge_attention,
)
from tp_engine.kernels.attention.gpu.prefix_attention import Groups, find_groups, prefix_attention
from tp_engine.kernels.attention.gpu.rope import Rotation, rope_and_store
from tp_engine.kernels.ops import Attention, Batch


class PreparedTable(NamedTuple):
    """The attention metadata that `prepare` computed for one block table.

    `groups` is filled only if the plan has prefix splits, and `splits` only if it has extra programs.
    """

    batch: Batch
    plan: DecodePlan | None
    groups: Groups
    splits: Splits


class PagedAttention:
    """Paged attention on one GPU. It keeps the metadata of the batches that were prepared last."""

    def __init__(
        self, planner: DecodePlanner, may_split: bool, group_buffers: Tensor, split_buffers: Tensor
    ) -> None:
        """Without `may_split`, the context pass takes every sequence, however short."""
        self.may_split = may_split
        self.target = planner.target
        self.planner = planner
        self.group_buffers = group_buffers  # [block tables, 3, sequences], used round-robin
        self.split_buffers = split_buffers  # [block tables, 3, sequences or extra programs], likewise
        self.prepared: deque[PreparedTable] = deque(maxlen=group_buffers.shape[0])  # The latest first.
        self._turns = cycle(range(group_buffers.shape[0]))

    def prepare(self, batch: Batch, attention: Attention) -> None:
        """Find a batch's shared prefixes and KV splits, once for all the layers that use its block table."""
        turn = next(self._turns)
        groups = Groups(*self.group_buffers[turn].unbind())
        splits = Splits(*self.split_buffers[turn].unbind())
        plan = self.planner.plan(batch, attention) if self.may_split else None
        if plan and plan.prefix_splits:
            find_groups(self.target, batch, attention, plan, groups)
        if plan and plan.extra_programs:
            choose_splits(batch, attention, plan=plan, shared_lens=groups.shared_lens, splits=splits)
        self.prepared.appendleft(PreparedTable(batch, plan, groups, splits))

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
        if table is None:
            raise ValueError(
                f"`attend` takes one of the last {self.prepared.maxlen} batches that were prepared."
            )
        plan = None if table.plan is None else self.planner.plan(batch, attention, prepared=table.plan)
        if rotation is not None and not (plan and plan.may_fuse):
            rope_and_store(rotation, attention)
            rotation = None

        max_short_len = plan.max_short_len if plan else 0
        if batch.max_query > max_short_len:
            context_attention(self.target, queries, batch, attention, out, max_short_len=max_short_len)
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
        if rotation is None and (plan.extra_programs or plan.prefix_splits):
            merge_attention(batch, attention, out, plan=plan, shared_lens=shared_lens, splits=table.splits)
