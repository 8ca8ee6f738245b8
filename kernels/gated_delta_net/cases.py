"""Test cases for the Gated DeltaNet kernels.

Each back end has its own layout for a state, so a case runs an earlier step to write the state it starts
from.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from tp_engine.kernels.attention.cases import Span
from tp_engine.kernels.cases.case import Case, Inputs
from tp_engine.kernels.gated_delta_net import reference
from tp_engine.kernels.ops import DeltaNet, StateBatch
from tp_engine.layers.gated_delta_net.spec import WORK_FLOATS, DeltaNetShape

EPS = 1e-3  # This is about a head's mean square, so a kernel that leaves out epsilon fails.
# The convolved inputs, the state, the corrections and the output are each rounded to the activations' type.
ROUNDINGS = 4
# The earlier step runs this many tokens past the state that the case starts from, as with rejected drafts.
REJECTED = 2
SNAPSHOT_EVERY = 45  # A case saves a state at this interval of tokens.


class DeltaNetCases(Inputs):
    """Builds Gated DeltaNet cases: recurrent states, and the steps that continue from them."""

    def delta_net(self, shape: DeltaNetShape, spans: Sequence[Span], padding: int = 0) -> Case:
        """Return a case that runs each span's new tokens and saves states as it goes.

        The cached tokens are run first, into slots that were filled with NaN. `padding` is the number of
        padding tokens, and also of padding sequences.
        """
        max_tokens = sum(span.length + REJECTED for span in spans) + padding
        ops = self.start(tokens=max_tokens, sequences=len(spans) + padding)
        saved_offsets = [{span.new - 1, *range(SNAPSHOT_EVERY, span.new, SNAPSHOT_EVERY)} for span in spans]
        net = self._net(shape, slots=len(spans) + sum(map(len, saved_offsets)), tokens=max_tokens)
        values = shape.value_heads * shape.value_dim
        width = shape.channels + values + 2 * shape.value_heads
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
        ops.delta_net(x, first_batch, net, self.blank(len(x), values))

        free_slots = iter(range(len(spans), len(net.states)))
        saves = [
            [next(free_slots) if offset in offsets else -1 for offset in range(span.new)]
            for offsets, span in zip(saved_offsets, spans, strict=True)
        ]
        x = self._concatenate(
            [inputs[span.cached :] for inputs, span in zip(sequences, spans, strict=True)], padding
        )
        out = self.blank(len(x), values)

        def expected() -> Tensor:
            outputs = []
            new_inputs = x[: len(x) - padding].split([span.new for span in spans])
            for inputs, span, new in zip(sequences, spans, new_inputs, strict=True):
                outputs.append(
                    reference.delta_net(torch.cat([inputs[: span.cached], new]), net)[span.cached :]
                )
            return torch.cat(outputs)

        run = partial(ops.delta_net, x, self._state_batch(sources, saves, padding), net, out)
        return Case(ops, run, out, expected, ROUNDINGS * self.tolerance)

    def _net(self, shape: DeltaNetShape, slots: int, tokens: int) -> DeltaNet:
        """Build a random layer whose heads decay at very different rates, from one token to hundreds."""
        return DeltaNet(
            shape=shape,
            states=self.blank(slots, shape.floats, "float32"),
            conv_weights=self.put(
                self.random(shape.conv_kernel_size, shape.channels) / math.sqrt(shape.conv_kernel_size)
            ),
            A_log=self.put(torch.linspace(-5, 1, shape.value_heads)),
            dt_bias=self.put(self.random(shape.value_heads)),
            norm=self.put(self.random(shape.value_dim)),
            norm_eps=EPS,
            convolved=self.blank(tokens, shape.channels),
            work=self.blank(tokens, WORK_FLOATS * shape.value_heads, "float32"),
        )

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
