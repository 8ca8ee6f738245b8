"""A pipeline's steps. Its stages are all busy only while as many steps of like size are in flight."""

import math
from collections.abc import Collection
from itertools import islice

from tp_engine.scheduler.queues import Queues
from tp_engine.scheduler.sequence import Sequence
from tp_engine.scheduler.step_builder import StepBuilder

# Of the budget, which suits the device: the tokens that take as long to compute as the weights do to read.
STEP_OVERHEAD = 1 / 32


class MicroBatchBuilder(StepBuilder):
    """Takes one share of the work at hand, and leaves the rest to the steps that follow it down the stages.

    A token is sampled on the last stage and embedded on the first, so a step never carries one over.
    """

    def __init__(
        self,
        queues: Queues,
        budget: int,
        shares: int,
        *,
        chunking: bool,
        only: Collection[int] | None,
        ahead: bool,
    ) -> None:
        super().__init__(queues, budget, chunking=chunking, only=only, ahead=ahead)
        self.shares = shares

    def _allowed(self) -> list[Sequence]:
        """A sequence whose next token is being sampled sits this step out."""
        return [seq for seq in super()._allowed() if seq.remaining]

    def _add_decodes(self) -> list[Sequence]:
        prefilling = super()._add_decodes()
        share = math.ceil((len(self.queues.running) - len(prefilling)) / self.shares)
        self.left += len(self.chunks[share:])
        del self.chunks[share:]
        return prefilling

    def _add_prompts(self, prefilling: list[Sequence]) -> None:
        may_cut = self.chunking and self.shares > 1
        held_back = max(0, self.left - self._prompt_share()) if may_cut else 0
        self.left -= held_back
        super()._add_prompts(prefilling)
        self.left += held_back

    def _prompt_share(self) -> int:
        """The prompt tokens in a step that waste least.

        Each step costs an overhead, and the pipeline takes a step for each later stage to fill. So the waste
        is overhead * backlog / tokens + (shares - 1) * tokens.
        """
        waiting = islice(self.queues.waiting.values(), self.limits.max_batch_size)
        backlog = sum(len(seq.tokens) - seq.computed for seq in (*self.queues.running.values(), *waiting))
        overhead = self.limits.max_num_tokens * STEP_OVERHEAD
        return math.ceil(max(overhead, math.sqrt(overhead * backlog / (self.shares - 1))))
