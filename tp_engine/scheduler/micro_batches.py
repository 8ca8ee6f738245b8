"""A pipeline's steps. Its stages are all busy only while as many steps of like size are in flight."""

import math
from collections.abc import Collection
from itertools import islice

from tp_engine.scheduler.queues import Queues
from tp_engine.scheduler.sequence import Sequence
from tp_engine.scheduler.step_builder import StepBuilder

LEAST_PROMPT_SHARE = 1 / 8  # Of the budget. Smaller chunks would mostly pay for reading the weights.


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
        held_back = max(0, self.left - self._prompt_share()) if self.chunking else 0
        self.left -= held_back
        super()._add_prompts(prefilling)
        self.left += held_back

    def _prompt_share(self) -> int:
        """Of the tokens that are still to be computed, those in flight included."""
        waiting = islice(self.queues.waiting.values(), self.limits.max_batch_size)
        backlog = sum(len(seq.tokens) - seq.computed for seq in (*self.queues.running.values(), *waiting))
        return math.ceil(max(backlog / self.shares, self.budget * LEAST_PROMPT_SHARE))
