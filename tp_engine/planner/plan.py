"""The memory plan, and its display as a summary, a table or JSON."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tp_engine.declarations.buffers import Limits
from tp_engine.declarations.offload import Offload
from tp_engine.declarations.parameters import ParameterCount
from tp_engine.declarations.stages import Stage, WorldShape
from tp_engine.kv_cache.state_slots import max_sequences

TEMPORARY = ("activations", "image buffers", "logits and sampling", "kernel workspace", "offload staging")
BAR = 40
UNCOUNTED = ParameterCount(total=0, active=0)


def show_bytes(count: float) -> str:
    for unit, name in ((2**30, "GiB"), (2**20, "MiB")):
        if count >= unit:
            return f"{count / unit:.2f} {name}"
    return f"{count / 2**10:.2f} KiB"


def show_count(count: int) -> str:
    return f"{count / 1e9:.1f} billion" if count >= 1e9 else f"{count / 1e6:.1f} million"


@dataclass(frozen=True)
class RankPlan:
    """One rank's memory, in bytes."""

    terms: dict[str, int]  # On the device.
    offloaded_bytes: int
    budget: int

    @property
    def total(self) -> int:
        return sum(self.terms.values())

    @property
    def temporary(self) -> int:
        return sum(self.terms.get(name, 0) for name in TEMPORARY)


@dataclass(frozen=True)
class MemoryPlan:
    """The limits that every rank runs with, the size of the KV pool, and each rank's memory use."""

    limits: Limits
    pages: int
    host_pages: int
    offload: Offload
    ranks: tuple[RankPlan, ...]
    depths: tuple[int, ...]  # The number of layers in each stage.
    advice: tuple[str, ...] = ()
    parameters: ParameterCount = UNCOUNTED
    enforce_eager: bool = False  # No CUDA graphs are counted, so none may be captured.
    host_state_slots: int = 0
    spare_bytes: int = 0  # The host memory that all the ranks of a spare world take, or 0 if there is none.

    @property
    def shape(self) -> WorldShape:
        return WorldShape(len(self.ranks) // len(self.depths), len(self.depths))

    @property
    def draft_rank(self) -> int:
        """The rank that runs any draft model: the first of the last stage, where tokens are sampled."""
        return len(self.ranks) - self.shape.tp_size

    def stage_of(self, rank: int) -> Stage:
        return Stage(self.depths, rank // self.shape.tp_size)

    @property
    def tightest(self) -> RankPlan:
        """The rank with the least memory to spare."""
        return min(self.ranks, key=lambda rank: rank.budget - rank.total)

    @property
    def fits(self) -> bool:
        return self.tightest.total <= self.tightest.budget

    @property
    def sequence_pages(self) -> int:
        """The number of pages that a sequence of max_seq_len holds while it decodes."""
        return self.limits.peak_pages(self.limits.max_seq_len, chunk=1)

    @property
    def kv_tokens(self) -> int:
        """The KV pool's capacity in tokens, if it is filled with sequences of max_seq_len.

        Shorter sequences gain less from the pages that sliding windows free.
        """
        if not self.sequence_pages:  # The model has no paged cache, so only the batch size limits it.
            return self.limits.max_batch_size * self.limits.max_seq_len
        sequence_tokens = self.limits.pages_for(self.limits.max_seq_len) * self.limits.page_size
        return self.pages * sequence_tokens // self.sequence_pages

    def summary(self) -> str:
        rank = self.tightest
        limits = self.limits
        return (
            f"weights {show_bytes(rank.terms['weights'])}, buffers {show_bytes(rank.temporary)}, "
            f"KV pool {show_bytes(rank.terms['KV pool'])} ({self.kv_tokens:,} tokens) on the tightest rank; "
            f"max_seq_len {limits.max_seq_len}, max_num_tokens {limits.max_num_tokens}, "
            f"max_batch_size {limits.max_batch_size}"
        )

    def table(self) -> str:
        verdict = f"{'Fits' if self.fits else 'Does not fit'}: {self.summary()}"
        return "\n".join([*self._rank_lines(), *self._model_lines(), verdict, *self.advice])

    def to_json(self) -> dict[str, Any]:
        return {
            "fits": self.fits,
            "tp_size": self.shape.tp_size,
            "pp_size": self.shape.pp_size,
            "stage_layers": list(self.depths),
            "total_parameters": self.parameters.total,
            "active_parameters": self.parameters.active,
            "max_seq_len": self.limits.max_seq_len,
            "max_num_tokens": self.limits.max_num_tokens,
            "max_batch_size": self.limits.max_batch_size,
            "kv_tokens": self.kv_tokens,
            "state_slots": self.limits.state_slots,
            "offloaded_layers": len(self.offload.layers),
            "offloaded_expert_layers": len(self.offload.expert_layers),
            "spare_world_bytes": self.spare_bytes,
            "advice": list(self.advice),
            "ranks": [
                {
                    "weights_bytes": rank.terms["weights"],
                    "offloaded_bytes": rank.offloaded_bytes,
                    "activation_bytes": rank.temporary,
                    "kv_bytes": rank.terms["KV pool"],
                    "kv_bytes_per_sequence": self._kv_bytes(rank, self.sequence_pages),
                    "total_bytes": rank.total,
                    "available_bytes": rank.budget,
                    "terms": rank.terms,
                }
                for rank in self.ranks
            ],
        }

    def _kv_bytes(self, rank: RankPlan, pages: int) -> int:
        return rank.terms["KV pool"] // max(1, self.pages) * pages

    def _rank_lines(self) -> Iterator[str]:
        """Draw a bar chart of each rank's memory. Identical ranks share one chart."""
        scale = BAR / max(max(rank.total, rank.budget) for rank in self.ranks)
        for index, rank in enumerate(self.ranks):
            if rank in self.ranks[:index]:
                continue
            alike = [str(other) for other, plan in enumerate(self.ranks) if plan == rank]
            yield f"{'ranks' if len(alike) > 1 else 'rank'} {', '.join(alike)}"
            totals = {"total": rank.total, "available": rank.budget, "on the host": rank.offloaded_bytes}
            for name, size in (rank.terms | totals).items():
                if size:
                    bar = "#" * min(BAR, round(size * scale))
                    yield f"  {name:<20}{show_bytes(size):>12}  {bar or '.'}"

    def _model_lines(self) -> Iterator[str]:
        total, active = self.parameters
        yield f"Parameters: {show_count(total)} in total, {show_count(active)} active for a token"
        if self.spare_bytes:
            yield f"A spare world takes {show_bytes(self.spare_bytes)} of host memory"
        if len(self.depths) > 1:
            yield f"Layers in each stage: {', '.join(map(str, self.depths))}"
        limits = self.limits
        if slots := limits.state_slots:
            slot_bytes = max(rank.terms["recurrent states"] for rank in self.ranks) / slots
            yield (
                f"Recurrent states: {slots} slots of {show_bytes(slot_bytes)} a rank, for "
                f"{min(max_sequences(slots), limits.max_batch_size)} sequences at once and for snapshots"
            )
        unfreed = limits.table_entries(limits.max_seq_len)
        if self.sequence_pages < unfreed:
            yield (
                f"Sliding windows free their old pages: {limits.max_seq_len:,} tokens hold "
                f"{show_bytes(self._kv_bytes(self.tightest, self.sequence_pages))} of the pool, "
                f"not {show_bytes(self._kv_bytes(self.tightest, unfreed))}"
            )
