"""The steps that the test cases of all recurrent layers are made of.

Each back end has its own layout for a state, so a case runs an earlier step to write the state it starts
from.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import TypeVar

import torch
from torch import Tensor

from tp_engine.kernels.attention.cases import Span
from tp_engine.kernels.cases.case import Case, Inputs
from tp_engine.kernels.recurrent.interface import StateBatch

# The convolved inputs, the state, its updates and the output are each rounded to the activations' type.
ROUNDINGS = 4
# The earlier step runs this many tokens past the state that the case starts from, as with rejected drafts.
REJECTED = 2
SNAPSHOT_EVERY = 45  # A case saves a state at this interval of tokens.

Layer = TypeVar("Layer")


class RecurrentCases(Inputs):
    """Builds recurrent states, and the steps that continue from them."""

    def recurrent_steps(
        self,
        spans: Sequence[Span],
        padding: int,
        *,
        method: str,
        make_layer: Callable[[int, int], Layer],
        reference: Callable[[Tensor, Layer], Tensor],
        width: int,
        out_width: int,
    ) -> Case:
        """Return a case that runs each span's new tokens through a method of `Ops`, saving states as it goes.

        The cached tokens are run first, into slots that were filled with NaN. `padding` is the number of
        padding tokens, and also of padding sequences. `make_layer` takes the numbers of slots and of tokens.
        """
        max_tokens = sum(span.length + REJECTED for span in spans) + padding
        ops = self.start(tokens=max_tokens, sequences=len(spans) + padding)
        operation = getattr(ops, method)
        saved_offsets = [{span.new - 1, *range(SNAPSHOT_EVERY, span.new, SNAPSHOT_EVERY)} for span in spans]
        slots = len(spans) + sum(map(len, saved_offsets))
        layer = make_layer(slots, max_tokens)
        sequences = [self.activations(span.length, width) for span in spans]

        sources = [index if span.cached else -1 for index, span in enumerate(spans)]
        earlier = [
            torch.cat([inputs[: span.cached], self.activations(REJECTED, width)])
            for inputs, span in zip(sequences, spans, strict=True)
        ]
        earlier_saves = [
            [source if offset == span.cached - 1 else -1 for offset in range(span.cached + REJECTED)]
            for source, span in zip(sources, spans, strict=True)
        ]
        x = self._concatenate(earlier, padding=0)
        first_batch = self._state_batch([-1] * len(spans), earlier_saves, padding=0)
        operation(x, first_batch, layer, self.blank(len(x), out_width))

        free_slots = iter(range(len(spans), slots))
        saves = [
            [next(free_slots) if offset in offsets else -1 for offset in range(span.new)]
            for offsets, span in zip(saved_offsets, spans, strict=True)
        ]
        x = self._concatenate(
            [inputs[span.cached :] for inputs, span in zip(sequences, spans, strict=True)], padding
        )
        out = self.blank(len(x), out_width)

        def expected() -> Tensor:
            outputs = []
            new_inputs = x[: len(x) - padding].split([span.new for span in spans])
            for inputs, span, new in zip(sequences, spans, new_inputs, strict=True):
                outputs.append(reference(torch.cat([inputs[: span.cached], new]), layer)[span.cached :])
            return torch.cat(outputs)

        run = partial(operation, x, self._state_batch(sources, saves, padding), layer, out)
        return Case(ops, run, out, expected, ROUNDINGS * self.tolerance)

    def _concatenate(self, sequences: list[Tensor], padding: int) -> Tensor:
        """Concatenate the sequences' inputs, and append `padding` rows of NaN."""
        real = torch.cat(sequences)
        x = self.blank(len(real) + padding, real.shape[1])
        x[: len(real)] = real
        return x

    def _state_batch(self, sources: list[int], saves: list[list[int]], padding: int) -> StateBatch:
        """Build a padded `StateBatch`. `saves` has a list for each sequence, with a slot or -1 for each
        token.
        """
        lengths = [len(slots) for slots in saves]
        sequence_of = [index for index, length in enumerate(lengths) for _ in range(length)]
        none = [-1] * padding
        return StateBatch(
            sequence_of=self.integers(sequence_of + none),
            query_starts=self.integers(list(accumulate(lengths + [0] * padding, initial=0))),
            sources=self.integers(sources + none),
            saves=self.integers([slot for slots in saves for slot in slots] + none),
            max_query=max(lengths),
        )
