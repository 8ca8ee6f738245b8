"""What the float64 references of the recurrent layers share: the convolution, and the use of state slots."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tp_engine.kernels.recurrent.interface import CausalConv, StateBatch
from tp_engine.kernels.runtime.fallback import slices


class State(NamedTuple):
    """One sequence's recurrent state and conv state in one layer."""

    matrices: Tensor  # [heads, rows, columns]
    recent_inputs: Tensor  # [kernel_size - 1, channels]: the convolution's last inputs, oldest first


# Takes some tokens' inputs and the state before them, or None for zeros. Yields each token's output and the
# state after it.
Steps = Callable[[Tensor, State | None], Iterator[tuple[Tensor, State]]]


def convolve(inputs: Tensor, conv: CausalConv, start: State | None) -> tuple[Tensor, Tensor]:
    """Return the result [tokens, channels], and the conv state after each token."""
    recent_inputs = start.recent_inputs if start else inputs.new_zeros(conv.kernel_size - 1, conv.channels)
    windows = torch.cat([recent_inputs, inputs]).unfold(0, conv.kernel_size, 1)  # [tokens, channels, taps]
    sums = (windows * conv.weights.T).sum(2)
    return functional.silu(sums if conv.bias is None else sums + conv.bias), windows[:, :, 1:].mT


def advance_slots(
    x: Tensor, batch: StateBatch, steps: Steps, matrices: Tensor, conv: CausalConv, out: Tensor
) -> None:
    """Run a reference on a step's sequences, reading and writing their slots.

    `matrices` is a view [slots, heads, rows, columns] of the slots.
    """

    def in_slot(slot: int) -> State:
        recent_inputs = conv.states[slot, : (conv.kernel_size - 1) * conv.channels]
        return State(matrices[slot], recent_inputs.view(-1, conv.channels))

    starts = batch.query_starts.tolist()
    saves = batch.saves.tolist()
    out.zero_()
    for source, first, end in zip(batch.sources.tolist(), starts, starts[1:], strict=False):
        state = None if source < 0 else State(*(it.double() for it in in_slot(source)))
        for part in slices(end - first, x.shape[1] * conv.kernel_size):
            results = steps(x[first:end][part], state)
            for token, (output, state) in enumerate(results, start=first + part.start):
                out[token] = output
                if saves[token] >= 0:
                    for saved, current in zip(in_slot(saves[token]), state, strict=True):
                        saved.copy_(current)
