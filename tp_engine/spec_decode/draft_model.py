"""Drafting with a small model of its own, which one rank runs unsharded."""

from torch import Tensor

from tp_engine.declarations.own_drafters import DraftModelSpec
from tp_engine.model_executor.context import Context, StepInputs
from tp_engine.model_executor.decoder import Decoder
from tp_engine.model_executor.drafter import Drafter
from tp_engine.model_executor.head import LogitsHead


class SharedVocabularyHead(LogitsHead):
    """The draft model's LM head, cut to the ids that the target model has too.

    Two models with one tokenizer may pad their vocabularies differently.
    """

    def __init__(self, context: Context, vocab_size: int) -> None:
        super().__init__(context)
        self.vocab_size = vocab_size
        self._views: dict[int, Tensor] = {}  # By rows. The sampler expects the same tensor each time.

    def logits(self, indices: Tensor) -> Tensor:
        logits = super().logits(indices)
        return self._views.setdefault(len(logits), logits[:, : self.vocab_size])


class DraftModel(Drafter):
    """Runs a `DraftModelSpec`, from the draft model's own context.

    It has its own KV pool, and finds its pages there through the target model's block table.
    """

    def __init__(self, spec: DraftModelSpec, context: Context) -> None:
        super().__init__(context)
        self.decoder = Decoder(context)
        self.forwards["model"] = self.forward
        self.heads["head"] = SharedVocabularyHead(context, spec.vocab_size)

    def forward(self, step: StepInputs) -> None:
        # The target's RoPE rows may point into its own LongRoPE table.
        step = step._replace(rope_rows=step.batches[0].positions)
        with self.context.collectives.only(self.decoder.collectives, len(step.token_ids)):
            self.decoder.forward(step)
