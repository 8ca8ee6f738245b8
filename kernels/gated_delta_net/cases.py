"""Cases for the delta net. A state's layout is the back end's own, so an earlier step writes it."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from tp_engine.kernels import reference
from tp_engine.kernels.attention.cases import Span
from tp_engine.kernels.cases.case import Case, Inputs
from tp_engine.kernels.ops import DeltaNet, StateBatch
from tp_engine.kv_cache.state_spec import RecurrentState
from tp_engine.layers.gated_delta_net.spec import WORK_FLOATS

EPS = 1e-3  # About a head's mean square, so that a kernel which forgets it fails.
ROUNDINGS = 4  # To the activations' type: the convolved inputs, the state, the corrections and the output.
REJECTED = 2  # Tokens that the earlier step goes on for, after the state that the case starts from.
SNAPSHOT_EVERY = 45  # Tokens.


class DeltaNetCases(Inputs):
    """Builds states and the steps that continue from them."""

    def delta_net(self, shape: RecurrentState, spans: Sequence[Span], padding: int = 0) -> Case:
        """Run the cached tokens into slots of NaN; the case runs the new ones, and saves states as it goes.

        `padding` counts both tokens and sequences.
        """
        most_tokens = sum(span.length + REJECTED for span in spans) + padding
        ops = self.start(tokens=most_tokens, sequences=len(spans) + padding)
        saved_places = [{span.new - 1, *range(SNAPSHOT_EVERY, span.new, SNAPSHOT_EVERY)} for span in spans]
        net = self._net(shape, slots=len(spans) + sum(map(len, saved_places)), tokens=most_tokens)
        values = shape.value_heads * shape.value_dim
        width = shape.channels + values + 2 * shape.value_heads
        texts = [self.activations(span.length, width) for span in spans]

        sources = [index if span.cached else -1 for index, span in enumerate(spans)]
        earlier = [
            torch.cat([text[: span.cached], self.activations(REJECTED, width)])
            for text, span in zip(texts, spans, strict=True)
        ]
        earlier_saves = [
            [source if place == span.cached - 1 else -1 for place in range(span.cached + REJECTED)]
            for source, span in zip(sources, spans, strict=True)
        ]
        x = self._joined(earlier, padding=0)
        first_batch = self._state_batch([-1] * len(spans), earlier_saves, padding=0)
        ops.delta_net(x, first_batch, net, self.blank(len(x), values))

        free_slots = iter(range(len(spans), len(net.states)))
        saves = [
            [next(free_slots) if place in places else -1 for place in range(span.new)]
            for places, span in zip(saved_places, spans, strict=True)
        ]
        x = self._joined([text[span.cached :] for text, span in zip(texts, spans, strict=True)], padding)
        out = self.blank(len(x), values)

        def expected() -> Tensor:
            outputs = []
            new_inputs = x[: len(x) - padding].split([span.new for span in spans])
            for text, span, new in zip(texts, spans, new_inputs, strict=True):
                outputs.append(reference.delta_net(torch.cat([text[: span.cached], new]), net)[span.cached :])
            return torch.cat(outputs)

        run = partial(ops.delta_net, x, self._state_batch(sources, saves, padding), net, out)
        return Case(ops, run, out, expected, ROUNDINGS * self.tolerance)

    def _net(self, shape: RecurrentState, slots: int, tokens: int) -> DeltaNet:
        """Its heads forget at very different rates: in about a token, and in hundreds."""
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

    def _joined(self, texts: list[Tensor], padding: int) -> Tensor:
        """The padding's rows are NaN."""
        real = torch.cat(texts)
        x = self.blank(len(real) + padding, real.shape[1])
        x[: len(real)] = real
        return x

    def _state_batch(self, sources: list[int], saves: list[list[int]], padding: int) -> StateBatch:
        """`saves` has a list for each sequence."""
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
